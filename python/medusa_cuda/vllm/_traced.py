"""Saves what Dynamo and vLLM's backend made of a model, so that a later start need not trace it again.

vLLM saves this itself only for a model that it compiles ahead of time, and it runs Llama and many others
without that. The result of tracing has three parts: Dynamo's bytecode for the forward function, vLLM's source
code that calls the model's pieces in turn, and Inductor's artifact for each piece. All three are saved as a
normal start made them, and vLLM runs the loaded ones as it would run its own.
"""

import builtins
import importlib
import marshal
import os
import sys
import tempfile
import types
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.compilation import backends, codegen, piecewise_backend
from vllm.compilation.compiler_interface import is_compile_cache_enabled

from medusa_cuda.torch import _sources

_COMPILED_FUNCTION = "__compiled_fn"  # Dynamo's name for the backend's result begins with this
_COMPILERS = ("torch", "triton", "sympy", "mpmath", "networkx", "functorch", "vllm.compilation")


class UnusableError(Exception):
    """Says why a trace cannot be saved or loaded."""


class _Piece(NamedTuple):
    name: str
    symbolic_inputs: list[int]
    returns_tuple: bool
    artifacts: dict[str, int]  # for each range of sizes, a place in the trace's list of artifacts


def _artifact_bytes(artifact: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(path=f"{folder}/artifact")
        return Path(folder, "artifact").read_bytes()


def _load_artifact(data: bytes) -> Any:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        return torch._inductor.CompiledArtifact.load(path=file.name)


def _pieces_of(backend: Any) -> tuple[list[_Piece], list[bytes]]:
    """Equal layers share one artifact."""
    places: dict[Any, int] = {}
    pieces = []
    for name in (item.submod_name for item in backend.piecewise_graphs if not item.is_splitting_graph):
        wrapper = getattr(backend.split_gm, name)
        piece = getattr(wrapper, "runnable", wrapper)
        artifacts = {
            str(sizes): places.setdefault(entry.runnable, len(places))
            for sizes, entry in piece.range_entries.items()
        }
        pieces.append(_Piece(name, piece.sym_shape_indices, piece.returns_tuple, artifacts))
    return pieces, list(map(_artifact_bytes, places))


def _globals_of(module: Any) -> dict[str, Any]:
    found: dict[str, Any] = type(module).forward.__globals__
    return found


def _added_globals(module: Any, earlier: Collection[str]) -> dict[str, str]:
    """Returns the globals that Dynamo made for its bytecode, each with the name of the module that it is."""
    variables, added = _globals_of(module), {}
    for name in module._compiled_bytecode.co_names:
        if name not in variables or (name in earlier and not name.startswith("__import_")):
            continue
        if name.startswith(_COMPILED_FUNCTION):
            added[name] = _COMPILED_FUNCTION
        elif variables[name] is vars(builtins):
            added[name] = "__builtins__"
        elif sys.modules.get(getattr(variables[name], "__name__", "")) is variables[name]:
            added[name] = variables[name].__name__
        else:
            raise UnusableError(
                f"Dynamo's bytecode refers to a {type(variables[name]).__name__} that it made"
            )
    if list(added.values()).count(_COMPILED_FUNCTION) != 1:
        raise UnusableError("Dynamo's bytecode does not call exactly one compiled graph")
    return added


class Trace(NamedTuple):
    imports: list[str]  # tracing runs the imports in the traced functions, which may register operators
    bytecode: bytes
    added_globals: dict[str, str]
    cache_folder: str | None  # relative to vLLM's root, or None if the user had chosen one outside
    source: str
    source_names: list[str]
    source_constants: list[Any]
    pieces: list[_Piece]
    artifacts: list[bytes]

    def plain(self) -> tuple[Any, ...]:
        """Returns the trace as built-in types, so that an archive names no class of this file."""
        return tuple(self._replace(pieces=list(map(tuple, self.pieces))))  # type: ignore[arg-type]

    @classmethod
    def from_plain(cls, fields: tuple[Any, ...]) -> "Trace":
        read = cls(*fields)
        return read._replace(pieces=[_Piece(*one) for one in read.pieces])


class Loader:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._artifacts: list[Any] = []
        self._is_used = False

    def has_unused_kernels(self) -> bool:
        return bool(self._artifacts) and not self._is_used

    def _use_cache_folder(self, backend: Any) -> tuple[str, str]:
        """Points the compilers' caches where vLLM does. Returns the model's folder and this rank's."""
        ranks = backend.vllm_config.parallel_config
        folder, at_capture = backend.compilation_config.cache_dir, self._trace.cache_folder
        if not folder:
            if at_capture is None:
                raise UnusableError("the capture had a cache_dir of its own, and this start has none")
            folder = os.path.join(envs.VLLM_CACHE_ROOT, at_capture)
        own = os.path.join(folder, f"rank_{ranks.rank}_{ranks.data_parallel_index}", backend.prefix)
        is_off = not is_compile_cache_enabled(backend.inductor_config)
        backend.compiler_manager.initialize_cache(own, is_off, backend.prefix)
        return folder, own

    def load_kernels(self, module: Any) -> Any:
        """Loads the pieces' artifacts once, and leaves the module as it is. Returns a new backend."""
        prefix = module._compile_prefix or module._compile_tag
        backend = backends.VllmBackend(module.vllm_config, prefix, use_aot_compile=False)
        self._folders = self._use_cache_folder(backend)
        for data in self._trace.artifacts[len(self._artifacts) :]:
            self._artifacts.append(_load_artifact(data))
        return backend

    def _compiled_function(self, backend: Any) -> Any:
        trace, config, callables = self._trace, backend.vllm_config, {}
        for number, saved in enumerate(trace.pieces):
            piece = piecewise_backend.PiecewiseBackend(
                graph=None,
                vllm_config=config,
                piecewise_compile_index=number,
                total_piecewise_compiles=len(trace.pieces),
                sym_shape_indices=saved.symbolic_inputs,
                vllm_backend=backend,
                returns_tuple=saved.returns_tuple,
                compiled_runnables={sizes: self._artifacts[at] for sizes, at in saved.artifacts.items()},
                submod_name=saved.name,
            )
            callables[saved.name] = backends.wrap_with_cudagraph_if_needed(
                piece, config, config.compilation_config, piece.is_first_graph, piece.is_last_graph
            )
        return codegen.compile_execution_fn(
            trace.source, callables, trace.source_names, trace.source_constants
        )

    def load_into(self, module: Any) -> None:
        """Afterwards the module is compiled. If this raises, vLLM can still compile it as usual."""
        for name in self._trace.imports:
            importlib.import_module(name)
        code: types.CodeType = marshal.loads(self._trace.bytecode)
        backend = self.load_kernels(module)
        backend.configure_post_pass()  # a pass may set up what its fused kernels need
        own = {
            _COMPILED_FUNCTION: torch.compiler.disable(self._compiled_function(backend)),
            "__builtins__": vars(builtins),
        }
        added = self._trace.added_globals.items()
        _globals_of(module).update(
            {name: own.get(what) or importlib.import_module(what) for name, what in added}
        )
        module.compilation_config.cache_dir, module.compilation_config.local_cache_dir = self._folders
        module._compiled_bytecode, module.compiled = code, True
        self._is_used = True


class Tracing:
    """Follows the tracing of one module. Create this first, and wrap vLLM's backend with `backend`."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._earlier_globals = set(_globals_of(module))
        self._earlier_modules = set(sys.modules)
        self._result: Any = None

    def backend(self, original: Any, backend: Any, *arguments: Any, **named: Any) -> Any:
        new = (name for name in list(sys.modules) if name not in self._earlier_modules)
        self._imports = [
            name for name in new if _sources.loaded_file(name) and not name.startswith(_COMPILERS)
        ]
        self._result = original(backend, *arguments, **named)
        return self._result

    def trace(self) -> Trace:
        module, result = self._module, self._result
        if result is None or getattr(module, "_compiled_bytecode", None) is None:
            raise UnusableError("vLLM has not kept Dynamo's bytecode")
        folder, root = Path(module.compilation_config.cache_dir), envs.VLLM_CACHE_ROOT
        return Trace(
            self._imports,
            marshal.dumps(module._compiled_bytecode),
            _added_globals(module, self._earlier_globals),
            os.path.relpath(folder, root) if folder.is_relative_to(root) else None,
            result.execution_code,
            result.submod_names,
            result.consts,
            *_pieces_of(result.vllm_backend),
        )
