"""The stages of archives that were made before breakable graphs could be saved. They are frozen.

Those archives restore only decode graphs, and not the largest. They name this module and the variables of its
functions, so neither can be renamed. `_stages` makes the stages of a new archive.
"""

from collections.abc import Callable
from typing import Any

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines import host_state, patching
from medusa_cuda.sglang import _features, _seams


def _name(runner: Any, shape_key: Any = None) -> str:
    phase = type(runner).__name__.removesuffix("CudaGraphRunner").lower()
    parts = vars(shape_key).values() if shape_key is not None else ()
    return "/".join([phase, *(str(part) for part in parts if part is not None)])


def _prepare(backend: Any) -> None:
    """Once the backend's first shape has made what the others share."""
    runner = backend._cuda_graph_runner
    model_runner = runner.model_runner
    cache = model_runner.token_to_kv_pool
    medusa.track(kv_cache=cache, requests=model_runner.req_to_token_pool)
    # Dummy batches write the cache's padding slot. Outputs and partial results are written before each use.
    medusa.scratch(
        [getattr(cache, name, None) for name in ("k_buffer", "v_buffer")],
        [one for name, one in vars(model_runner.attn_backend).items() if name.startswith("cuda_graph_attn_")],
        backend._outputs,
        backend._output_buffer,
    )
    # Their counters advance with each call, and a restore skips the same calls on every rank.
    for one in _features.all_reduces():
        workspace = one._lease._workspace
        medusa.scratch(workspace.control.epoch, workspace.control.semaphores[one.rank])
    # Graphs record it, and the scheduler waits for it before it overwrites their inputs.
    if (event := getattr(runner, _seams.EVENT, None)) is not None:
        api.bind_event(f"{type(runner).__name__}.{_seams.EVENT}", event.cuda_event)


def _capture_or_restore(
    backend: Any, shape_key: Any, capture_inputs: Any, capture: Callable[[], None]
) -> None:
    all_reduces = _features.all_reduces()
    rows = [one._num_registered_rows + len(one._pending_graph_inputs) for one in all_reduces]
    medusa.configure({"next rows of the all-reduce's tables": rows})
    roots = {"backend": backend, "context": patching.find(_seams.CONTEXT)()}

    def work() -> tuple[Any, Any, list[list[tuple[int, int]]]]:
        counts = [len(one._pending_graph_inputs) for one in all_reduces]
        with host_state.unchanged(roots):
            capture()
            # All that the pass is known to leave is taken out here, and put back as after a restore.
            del backend._capture_inputs[shape_key]
            inputs = []
            for one, count in zip(all_reduces, counts, strict=True):
                inputs.append(one._pending_graph_inputs[count:])
                del one._pending_graph_inputs[count:]
            return backend._graphs.pop(shape_key), backend._outputs.pop(shape_key), inputs

    graph, output, inputs = medusa.stage(
        _name(backend._cuda_graph_runner, shape_key), work, pool=backend._pool
    )
    backend._graphs[shape_key] = graph
    backend._outputs[shape_key] = output
    backend._capture_inputs[shape_key] = capture_inputs
    for one, noted in zip(all_reduces, inputs, strict=True):
        one._pending_graph_inputs.extend(noted)


class Graphs:
    """Its methods take the place of SGLang's, and are given the originals."""

    def __init__(self) -> None:
        self._has_skippable = False

    def _always_run(self, name: str, reason: str, backend: Any, capture: Callable[[], None]) -> None:
        """As a stage, it shares its pool with later ones. A restore could not, after a skipped stage."""

        def work() -> None:
            api.always_run(reason)
            capture()

        if self._has_skippable:
            capture()
        else:
            medusa.stage(name, work, pool=backend._pool)

    def capture_phase(self, original: Callable[[Any], None], runner: Any) -> None:
        if type(runner.backend) is patching.find(_seams.FULL_BACKEND):
            original(runner)
        else:
            reason = "SGLang's breakable graphs hold Python functions, which run between their pieces"
            self._always_run(_name(runner), reason, runner.backend, lambda: original(runner))

    def capture_one(
        self,
        original: Callable[..., None],
        backend: Any,
        shape_key: Any,
        forward_fn: Callable[[], Any],
        capture_inputs: Any = None,
        **named: Any,
    ) -> None:
        def capture() -> None:
            original(backend, shape_key, forward_fn, capture_inputs=capture_inputs, **named)

        if type(backend) is not patching.find(_seams.FULL_BACKEND):
            capture()
        elif backend._graphs:
            self._has_skippable = True
            _capture_or_restore(backend, shape_key, capture_inputs, capture)
        else:
            reason = "the first shape's forward pass creates what SGLang keeps for all of them"
            self._always_run(_name(backend._cuda_graph_runner, shape_key), reason, backend, capture)
            _prepare(backend)
