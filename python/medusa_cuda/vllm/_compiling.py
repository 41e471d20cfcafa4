"""Compiles the model without running it, so that the profiling pass is only a pass, and can be skipped.

vLLM compiles a model during its first forward pass. So every start begins such a pass, and stops it just
before the first compiled piece would run. By then vLLM has compiled the model or loaded it from its cache.
"""

import contextlib
import functools
import pickle
import time
from collections.abc import Callable
from typing import Any

import torch

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines import gate, patching
from medusa_cuda.vllm import _basis, _support, _traced

_STAGE = "compiled-model"
_KEY = "compiled-model#trace"
_BASIS_KEY = "compiled-model#basis"


class _Compiled(BaseException):
    """Ends the pass. No handler of the engine's may take it for a fault."""


def _stop(*_: Any, **__: Any) -> None:
    raise _Compiled


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, _traced.UnusableError) else repr(error)


class Compiler:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._saved: dict[str, bytes | None] = {_KEY: None, _BASIS_KEY: None}
        self._traced_files: set[Any] = set()
        self.seconds = 0.0  # spent on compiling or loading the model, without saving it

    @functools.cached_property
    def archived(self) -> _traced.Loader | None:
        data = api.get_condition(_KEY)
        return None if data is None else _traced.Loader(_traced.Trace.from_plain(pickle.loads(data)))

    @functools.cached_property
    def _archived_basis(self) -> _basis.Basis | None:
        data = None if api.get_mode() == api.Mode.RECORD else api.get_condition(_BASIS_KEY)
        return None if data is None else _basis.Basis(*pickle.loads(data))

    def would_compile_the_same(self) -> bool:
        """Returns whether the model's source and the compilers are those of the capture."""
        basis = self._archived_basis
        return basis is not None and basis.change() is None and basis.compilers == _basis.compilers()

    def conditions(self) -> dict[str, bytes | None]:
        """Returns what the last stage of a recording start must save."""
        return self._saved

    def compile(self, forward_pass: Callable[[], object]) -> None:
        if self._archived_basis is not None and (change := self._archived_basis.change()) is not None:
            api.fail_later_stages(change)
        # The stage does nothing. It restores only if the machine, settings and model are as at capture.
        medusa.value(_STAGE, lambda: None)
        outcome = api.get_outcome() if gate.is_part_on("compiled") else api.Outcome.NONE
        if not patching.find(_support.IS_COMPILED)(self._runner.get_model()):
            return
        began = time.perf_counter()
        compilers = _basis.compilers() if api.get_mode() == api.Mode.RECORD else None
        with contextlib.suppress(_Compiled), contextlib.ExitStack() as stack:
            stack.callback(patching.wrap_seam(_support.BACKEND, self._note_files))
            stack.callback(patching.wrap_seam(_support.RUN_PIECE, _stop))
            stack.callback(patching.wrap_seam(_support.TRACE, functools.partial(self._first_call, outcome)))
            forward_pass()
        self._runner.kv_connector.set_disabled(False)  # as at the end of the pass
        self.seconds += time.perf_counter() - began
        config = self._runner.compilation_config
        config.compilation_time = config.compilation_time or self.seconds
        if compilers is not None:
            basis = _basis.Basis.of(compilers, self._traced_files | config.traced_files)
            self._saved[_BASIS_KEY] = pickle.dumps(tuple(basis))

    def _note_files(self, original: Any, backend: Any, *arguments: Any, **named: Any) -> Any:
        """The backend clears vLLM's list of the traced files."""
        self._traced_files |= backend.compilation_config.traced_files
        return original(backend, *arguments, **named)

    def _first_call(self, outcome: api.Outcome, original: Any, module: Any, *more: Any, **named: Any) -> Any:
        """It takes the place of the call in which Dynamo would trace the module."""
        with contextlib.ExitStack() as stack:
            if outcome == api.Outcome.RESTORED:
                self._load(module)
            elif outcome == api.Outcome.SAVED:
                tracing = _traced.Tracing(module)
                stack.callback(self._save, tracing, torch.cuda.memory_allocated())
                stack.callback(patching.wrap_seam(_support.BACKEND, tracing.backend))
            try:
                return original(module, *more, **named)
            except _Compiled:
                module.compiled = True  # vLLM notes this only when the call returns
                raise

    def _save(self, tracing: _traced.Tracing, tensor_bytes: int) -> None:
        began = time.perf_counter()
        try:
            if torch.cuda.memory_allocated() != tensor_bytes:
                raise _traced.UnusableError("tracing it leaves tensors on the GPU")
            self._saved[_KEY] = pickle.dumps(tracing.trace().plain(), protocol=5)
        except Exception as error:  # the compilers' objects can be anything
            api.log(f"later starts will trace the model again: {_why(error)}.")
        self.seconds -= time.perf_counter() - began

    def _load(self, module: Any) -> None:
        try:
            if self.archived is None:
                return
            if not self.would_compile_the_same():
                raise _traced.UnusableError("the code or the settings of Inductor or Triton have changed")
            self.archived.load_into(module)
        except Exception as error:  # the compilers can raise anything
            api.log(f"vLLM traces the model as in a normal start: {_why(error)}.")
