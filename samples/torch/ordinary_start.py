"""The same start-up as `start_with_medusa`, with PyTorch alone."""

from collections.abc import Callable
from typing import Any

import torch
from engine import Engine


def _capture(forward: Callable[[], Any], pool: Any, stream: torch.cuda.Stream) -> Callable[[], Any]:
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
        output = forward()

    def replay() -> Any:
        graph.replay()
        return output

    return replay


def start_ordinarily(engine: Engine, *, with_graphs: bool) -> dict[str, bool]:
    with engine.stopwatch.timing("cache"):
        engine.allocate(engine.fit_cache())
    if with_graphs:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for batch in engine.batches_to_capture():
            with engine.stopwatch.timing("graphs"):
                batch.step = _capture(batch.forward, pool, stream)
    engine.finish_loading()
    return {}
