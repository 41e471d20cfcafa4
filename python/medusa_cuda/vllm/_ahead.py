"""Loads the compiled model's kernels before the weights, which the start plan is still reading meanwhile.

vLLM would wait for the weights first. Only the order changes: what is loaded here is kept apart, and is used
when vLLM asks for the very same thing. It is all done on the engine's own thread, because Inductor's settings
and the variables that name its cache are shared by the whole process.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.utils.torch_utils import set_default_torch_dtype

from medusa_cuda import api
from medusa_cuda.engines import gate, patching
from medusa_cuda.vllm import _compiling, _support

_KEY = "compiled-model#path"
_load_from_cache = patching.find(_support.LOAD_FUNCTION)  # before the plugin wraps it
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def is_wanted() -> bool:
    return api.get_mode() in (api.Mode.RESTORE, api.Mode.CHECK) and gate.is_part_on("compiled")


@contextlib.contextmanager
def _caches_put_back() -> Iterator[None]:
    """Loading moves the compilers' caches. Kernels that prepare the weights were cached before that move."""
    earlier = {name: os.environ.get(name) for name in _CACHE_VARIABLES}
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _request(module: Any, path: Path) -> object:
    """Returns all that a loaded function depends on."""
    config = module.compilation_config
    return id(module), path, config.cudagraph_mode, repr(config.compile_factors())


class Ahead:
    """Make it before vLLM creates the model."""

    def __init__(self, compiler: _compiling.Compiler) -> None:
        self._compiler = compiler
        self._usual_type = torch.get_default_dtype()  # vLLM changes it while it loads the weights
        # What vLLM must ask for, and the function that it then gets.
        self._loaded: tuple[object, Any] | None = None
        self._first_path: str | None = None
        self._has_unused_function = False

    def conditions(self) -> dict[str, bytes | None]:
        """Returns what the last stage of a recording start must save."""
        path = self._first_path
        return {_KEY: None if path is None else os.fsencode(os.path.relpath(path, envs.VLLM_CACHE_ROOT))}

    def load(self, model: Any, place_caches: Callable[[], None]) -> None:
        """Whatever fails here is tried again at its usual time, and is reported then."""
        compiled = [one for one in model.modules() if not vars(one).get("do_not_compile", True)]
        if len(compiled) != 1:
            return
        began = time.perf_counter()
        with contextlib.suppress(Exception), _caches_put_back(), set_default_torch_dtype(self._usual_type):
            if not self._compiler.would_compile_the_same():
                return
            place_caches()
            if self._compiler.archived is not None:
                self._compiler.archived.load_kernels(compiled[0])
            elif (saved := api.get_condition(_KEY)) is not None and envs.VLLM_USE_MEGA_AOT_ARTIFACT:
                self._load_function(compiled[0], Path(envs.VLLM_CACHE_ROOT, os.fsdecode(saved)))
        self._compiler.seconds += time.perf_counter() - began

    def _load_function(self, module: Any, path: Path) -> None:
        """The path is the capture's, because vLLM derives it from settings that it has yet to complete."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(path.parents[1] / "inductor_cache")
        config = module.compilation_config
        traced_files = set(config.traced_files)
        self._has_unused_function = path.exists()
        try:
            self._loaded = _request(module, path), _load_from_cache(module, str(path))
        finally:
            config.traced_files = traced_files

    def load_function(self, original: Any, module: Any, path: str) -> Any:
        """It takes the place of vLLM's own loading of a model that was compiled ahead of time."""
        self._first_path = self._first_path or path
        (request, loaded), self._loaded = self._loaded or (None, None), None
        if loaded is None or request != _request(module, Path(path)):
            return original(module, path)
        self._has_unused_function = False
        return loaded

    def check_all_was_used(self) -> None:
        """A graph restores only if its kernels are loaded, which shows that the model still uses them.

        Kernels that only this class has loaded would pass that check wrongly.
        """
        trace = self._compiler.archived
        if self._has_unused_function or (trace is not None and trace.has_unused_kernels()):
            api.fail_later_stages(
                "vLLM has compiled the model again, as it does if the model's path has changed"
            )
