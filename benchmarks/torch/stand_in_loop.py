"""A capture loop that is shaped like vLLM's, with the stages that Medusa's plugin makes of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from model import WIDTH, Model

import medusa_cuda.torch as medusa


@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: int
    is_uniform: bool = False


@dataclasses.dataclass
class Entry:
    """The record of one piecewise graph."""

    batch: Batch
    graph: Any
    output: Any
    input_addresses: list[int] | None = None


def _borrowed(tensor: Any) -> Any:
    """Returns a view that owns nothing, so that later graphs can reuse the tensor's memory."""
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


class Loop:
    def __init__(self, model: Model, inputs: Any) -> None:
        self._model, self._inputs = model, inputs
        self._pool = torch.cuda.graph_pool_handle()
        self.graphs: list[Any] = []

    def run(self, sizes: range) -> None:
        """Each size has four stages: a warm-up and the pieces, and later a warm-up and the whole graph."""
        for kind, capture in (("piecewise", self._capture_pieces), ("full", self._capture_whole)):
            for size in sizes:
                medusa.stage(f"warm-up/{kind}/{size}", functools.partial(self._warm_up, self._prepare(size)))
                work = functools.partial(capture, self._prepare(size))
                entries = medusa.stage(f"{kind}/{size}", work, pool=self._pool, replayable=kind == "full")
                self.graphs += (entry.graph for of_piece in entries for entry in of_piece)

    def _prepare(self, size: int) -> Any:
        """An engine makes temporary tensors between its stages, for each batch's attention metadata."""
        torch.empty(size, WIDTH, device="cuda")
        return self._inputs[:size]

    def _warm_up(self, x: Any) -> None:
        self._model(x)

    def _capture(self, entries: list[list[Entry]], function: Callable[..., Any], *inputs: Any) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            outputs = function(*inputs)
        entries.append([Entry(Batch(len(inputs[0])), graph, tuple(map(_borrowed, outputs)))])
        return outputs

    def _capture_whole(self, x: Any) -> list[list[Entry]]:
        entries: list[list[Entry]] = []
        self._capture(entries, lambda x: [self._model(x)], x)
        return entries

    def _piece(self, number: int, x: Any, attended: Any = None) -> tuple[Any, ...]:
        """Runs the model from one attention to the next."""
        layers = self._model.layers
        x = layers[number - 1].after_attention(x, attended) if number else self._model.embedding(x)
        if number == len(layers):
            return (self._model.head(x),)
        return x, torch.empty_like(x), *layers[number].before_attention(x)

    def _capture_pieces(self, x: Any) -> list[list[Entry]]:
        entries: list[list[Entry]] = []
        outputs = self._capture(entries, functools.partial(self._piece, 0), x)
        for number, layer in enumerate(self._model.layers, start=1):
            x, attended, *projected = outputs
            layer.attention(*projected, attended)
            outputs = self._capture(entries, functools.partial(self._piece, number), x, attended)
        return entries
