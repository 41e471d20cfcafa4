"""One start of the workload that the argument names. It prints its processor seconds as JSON."""

import contextlib
import gc
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from model import WIDTH, Model, load_kernel
from stand_in_loop import Loop

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines import host_state
from medusa_cuda.torch import _series

SIZES = range(35, 0, -1)
LOOP_SIZES = range(20, 0, -1)

seconds: dict[str, float] = {}


@contextlib.contextmanager
def timing(graphs: list[Any]) -> Iterator[None]:
    """Notes this thread's time in the block, and the process's time until `graphs` are built."""
    gc.collect()
    thread, process = time.thread_time(), time.process_time()
    yield
    seconds["stages"] = time.thread_time() - thread
    if api.get_mode() == api.Mode.RESTORE:
        for graph in graphs:
            graph.raw_cuda_graph_exec()
    seconds["built"] = time.process_time() - process


def many_stages(model: Model, inputs: Any) -> None:
    pool, graphs = torch.cuda.graph_pool_handle(), []
    built: list[Any] = []
    with timing(built):
        for size in SIZES:
            graphs.append(medusa.graph(f"decode/{size}", lambda n=size: model(inputs[:n]), pool=pool))  # type: ignore[misc]
        built += (one._graph for one in graphs)


def one_stage(model: Model, inputs: Any) -> None:
    pool = torch.cuda.graph_pool_handle()

    def capture(size: int) -> tuple[Any, Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            return graph, model(inputs[:size])

    built: list[Any] = []
    with timing(built):
        graphs = medusa.stage("decode", lambda: [capture(size) for size in SIZES], pool=pool)
        built += (graph for graph, _ in graphs)


def engine_loop(model: Model, inputs: Any) -> None:
    """The series is set up as `engines.plugin` does it."""
    roots, loop = {"model": model}, Loop(model, inputs)
    series = _series.chosen = _series.Series((), lambda _: False, lambda: host_state.unchanged(roots))
    medusa.value("first", lambda: 0)  # an engine has measured its memory in a stage by now
    with medusa.steady(), timing(loop.graphs), series.running(roots):
        loop.run(LOOP_SIZES)
    api.stage_begin("last")
    if api.get_mode() == api.Mode.RECORD:
        for key, data in series.conditions().items():
            api.put_condition(key, data)
    api.stage_end()


def main() -> None:
    workload = {one.__name__: one for one in (many_stages, one_stage, engine_loop)}[sys.argv[1]]
    torch.set_grad_enabled(False)
    model = Model(layers=80 if workload is engine_loop else 32)
    inputs = torch.empty(max(SIZES), WIDTH, device="cuda")
    load_kernel()
    medusa.track(model=model, inputs=inputs)
    gc.freeze()  # which makes capture's collections around each stage quick
    workload(model, inputs)
    if api.get_mode() == api.Mode.RESTORE and api.get_outcome() != api.Outcome.RESTORED:
        sys.exit("error: a stage was not restored")
    print(json.dumps(seconds), flush=True)
    medusa.ready()


if __name__ == "__main__":
    main()
