"""The three kinds of stage."""

import json
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar, cast

import torch

from medusa_cuda.torch import _lazy_state, _pools, _support
from medusa_cuda.torch._run import Stage, perform

T = TypeVar("T")


class Graph(Generic[T]):
    """A CUDA graph and what its callable returned. The outputs hold nothing until the first replay."""

    def __init__(self, name: str, graph: Any, outputs: T, restored: bool) -> None:
        self.name = name
        self.outputs = outputs
        self.restored = restored
        self._graph = graph

    def replay(self) -> None:
        """Launches it on the current stream."""
        self._graph.replay()

    def pool(self) -> Any:
        """For the `pool` of a later graph."""
        return self._graph.pool()


def _checked(name: str, function: object, warm_up: object = None) -> dict[str, Any]:
    """Returns the callables by the names that messages give them."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise ValueError(f"a stage's name must be text, and not empty or with a zero character: {name!r}")
    callables = {"the callable": function} | ({} if warm_up is None else {"the warm-up": warm_up})
    for one in callables.values():
        if not callable(one):
            raise TypeError(f"stage {name!r} needs a callable, and was given a {type(one).__name__}")
    return callables


def graph(
    name: str,
    function: Callable[[], T],
    *,
    warmup: int = 2,
    pool: Any = None,
    stream: torch.cuda.Stream | None = None,
    capture_error_mode: str = "global",
    generators: Iterable[torch.Generator] = (),
) -> Graph[T]:
    """Runs `function` `warmup` times on a side stream and captures it, or restores the graph without that.

    `generators` are those of the GPU that it draws from, apart from the default one. The other arguments
    are those of `torch.cuda.graph`.
    """
    if isinstance(warmup, bool) or not isinstance(warmup, int) or warmup < 0:
        raise ValueError(f"warmup must be a whole number from 0 up, and is {warmup!r}")
    callables, handle = _checked(name, function), _pools.key_of(pool)
    generators = tuple(generators)
    if not all(isinstance(one, torch.Generator) and one.device.type == "cuda" for one in generators):
        raise TypeError(f"stage {name!r} takes only generators of a GPU, and was given {generators!r}")
    side = stream or _lazy_state.side_stream()

    def warm_up() -> None:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(warmup):
                function()
        torch.cuda.current_stream().wait_stream(side)

    def capture() -> tuple[Any, T]:
        captured = torch.cuda.CUDAGraph()
        # Newer releases register a generator when the graph first draws from it.
        for generator in generators if _support.shares_seed_blocks() else ():
            with torch.cuda.stream(_lazy_state.side_stream()):  # the default generator's seed is there too
                captured.register_generator_state(generator)
        with torch.cuda.graph(captured, pool=handle, stream=side, capture_error_mode=capture_error_mode):
            outputs = function()
        return captured, outputs

    with torch.cuda.device(side.device):
        (captured, outputs), restored = perform(
            Stage(name, capture, callables, warm_up, warmup, handle, stream=side)
        )
    return Graph(name, captured, outputs, restored)


def value(name: str, function: Callable[[], Any]) -> Any:
    """Returns what `function` returns, or returned at capture. It goes through JSON in every start."""

    def as_json() -> str:
        result = function()
        try:
            return json.dumps(result)
        except (TypeError, ValueError) as error:
            raise TypeError(f"value {name!r} is not JSON: {error}") from None

    text, _ = perform(Stage(name, as_json, _checked(name, function), is_value=True))
    return json.loads(text)


def stage(
    name: str,
    function: Callable[[], T],
    *,
    warm_up: Callable[[], object] | None = None,
    pool: Any = None,
    replayable: bool = True,
) -> T:
    """Runs `warm_up` and `function`, or restores what that returned. For engines with their own capture code.

    The result may have any number of graphs that `function` made with `torch.cuda.CUDAGraph()`, and their
    outputs. It must be the only place that keeps them. A restore gives a `RestoredGraph` for each.
    Declare the `pool` that the graphs share with those of other stages. Pass `replayable=False` if the graphs
    are pieces that cannot run alone, so that `medusa capture` does not launch them to compare them.
    """
    callables, handle = _checked(name, function, warm_up), _pools.key_of(pool)
    result, _ = perform(Stage(name, function, callables, warm_up, pool=handle, is_replayable=replayable))
    return cast(T, result)
