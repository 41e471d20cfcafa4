#!/usr/bin/env python3
"""Stands in for `vllm serve` and `sglang serve`, so that docs/deploy/README.md can be followed without a GPU.

It has no model. It makes one CUDA graph in a stage, launches that graph for each request to /health, and
serves /metrics. Medusa's calls and gauges are the real ones, and the options are its config.
"""

import argparse
import ctypes
import functools
import os
import signal
import sys
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from http.server import HTTPServer

from prometheus_client import MetricsHandler

from medusa_cuda import api
from medusa_cuda.engines import metrics, plugin, timing

GRAPH = "fill"
NON_BLOCKING_STREAM = 1


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if (status := getattr(driver(), name)(*arguments)) != 0:
        sys.exit(f"{name} failed with CUDA error {status}")


class Worker:
    """Its graph writes the length of the context into one word of GPU memory."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._stream, self._word, self._captured = c_void_p(), c_uint64(), c_void_p()
        context = c_void_p()
        call("cuInit", 0)
        call("cuDevicePrimaryCtxRetain", byref(context), 0)
        call("cuCtxSetCurrent", context)
        call("cuStreamCreate", byref(self._stream), NON_BLOCKING_STREAM)
        call("cuMemAlloc_v2", byref(self._word), c_size_t(4))
        api.mark_scratch(self._word.value, 4)

    def capture(self) -> None:
        graph = c_void_p()
        call("cuStreamBeginCapture_v2", self._stream, 0)
        call("cuMemsetD32Async", self._word, self._length, c_size_t(1), self._stream)
        call("cuStreamEndCapture", self._stream, byref(graph))
        api.put_graph(GRAPH, graph.value or 0)
        call("cuGraphInstantiateWithFlags", byref(self._captured), graph, c_uint64(0))

    def step(self) -> int:
        if not api.launch_graph(GRAPH, self._stream.value or 0):
            call("cuGraphLaunch", self._captured, self._stream)
        call("cuStreamSynchronize", self._stream)
        result = c_uint()
        call("cuMemcpyDtoH_v2", byref(result), self._word, c_size_t(4))
        return result.value


def server_on(host: str, port: int, is_healthy: Callable[[], bool]) -> HTTPServer:
    class Handler(MetricsHandler):  # type: ignore[misc, unused-ignore]
        def do_GET(self) -> None:
            if self.path == "/metrics":
                super().do_GET()
            elif self.path == "/health":
                self.send_response(200 if is_healthy() else 500)
                self.end_headers()
            else:
                self.send_error(404, "The stand-in serves only /health and /metrics")

    try:
        return HTTPServer((host, port), Handler)
    except (OSError, OverflowError) as error:
        sys.exit(f"cannot listen on {host}:{port}: {error}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model", nargs="?", help="any name")
    parser.add_argument("--model-path", help="the same, as SGLang takes it")
    parser.add_argument("--max-model-len", "--context-length", type=int, default=4096)
    parser.add_argument("--enable-metrics", action="store_true", help="it always serves them")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=os.environ.get("STAND_IN_PORT", "8000"))
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    plugin.is_wanted(uses_default_registry=True)  # which registers the gauges under `medusa run`
    api.set_config("model", str(options.model or options.model_path))
    is_sglang = os.path.basename(sys.argv[0]) == "sglang"
    api.set_config("--context-length" if is_sglang else "--max-model-len", str(options.max_model_len))

    worker = Worker(options.max_model_len)
    metrics.end_phase("launch")
    if not api.stage_begin("graphs"):
        worker.capture()
    api.stage_end()
    if api.begin_answers():
        api.put_answer(GRAPH, str(worker.step()).encode())
    api.ready()
    metrics.end_phase("stages")
    metrics.publish_outcome()

    server = server_on(options.host, options.port, lambda: worker.step() == options.max_model_len)
    metrics.publish_ready(timing.since_start())
    server.serve_forever()


if __name__ == "__main__":
    main()
