"""LoRA adapters with fixed weights, for capture's answers. Those of vLLM's own warm-ups hold only zeros."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from medusa_cuda.vllm._steps import Request

_LARGEST_CHANGE = 0.25  # roughly, of a layer's output against its input


def _fill(weights: Any, generator: torch.Generator) -> None:
    """A layer that packs several projections has a list, with None for one that the adapter leaves alone."""
    for tensor in weights if isinstance(weights, list) else [weights]:
        if tensor is not None:
            noise = torch.randn(tensor.shape, generator=generator, device="cpu")
            tensor.copy_(noise * (_LARGEST_CHANGE / tensor.shape[-1]) ** 0.5)


@contextlib.contextmanager
def loaded(runner: Any) -> Iterator[list[Any]]:
    """Gives the request for each of as many adapters as a batch can have, and unloads them afterwards."""
    from vllm.lora.request import LoRARequest

    if runner.lora_config is None:
        yield []
        return
    with contextlib.ExitStack() as stack:
        stack.callback(runner.maybe_remove_all_loras, runner.lora_config)
        stack.enter_context(runner.maybe_setup_dummy_loras(runner.lora_config, remove_lora=False))
        adapters = sorted(runner.lora_manager._adapter_manager.list_adapters().items())
        generator = torch.Generator("cpu").manual_seed(0)
        for _, adapter in adapters:
            for _, layer in sorted(adapter.loras.items()):
                _fill(layer.lora_a, generator)
                _fill(layer.lora_b, generator)
        yield [LoRARequest(f"_medusa_{number}", number, "/not/a/real/path") for number, _ in adapters]


def given_to(requests: Sequence[Request], adapters: Sequence[Any], active: int) -> list[Request]:
    """vLLM counts the requests without an adapter as one more that is active."""
    choices = itertools.cycle([*adapters, None][:active] or [None])
    return [request._replace(adapter=adapter) for request, adapter in zip(requests, choices, strict=False)]
