"""Loads the compiled model's kernels before the weights, which the start plan is still reading meanwhile.

vLLM would wait for the weights first. Only the order changes: what is loaded here is kept apart, and is used
when vLLM asks for the very same thing. It is all done on the engine's own thread, because Inductor's settings
and the variables that name its cache are shared by the whole process.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import envs
from vllm.utils.torch_utils import set_default_torch_dtype

from medusa_cuda import api
from medusa_cuda.engines import gate
from medusa_cuda.vllm import _compiling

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


class Ahead:
    """Make it before vLLM creates the model."""

    def __init__(self, compiler: _compiling.Compiler) -> None:
        self._compiler = compiler
        self._usual_type = torch.get_default_dtype()  # vLLM changes it while it loads the weights
        self._functions: dict[tuple[int, str], Any] = {}  # by the module's id and the file's path
        self._is_early = False

    def load(self, model: Any, place_caches: Callable[[], None]) -> None:
        """Whatever fails here is tried again at its usual time, and is reported then."""
        module = next((one for one in model.modules() if not vars(one).get("do_not_compile", True)), None)
        if module is None:
            return
        with (
            contextlib.suppress(Exception, _compiling.Stop),
            _caches_put_back(),
            set_default_torch_dtype(self._usual_type),
        ):
            place_caches()
            if self._compiler.archived is not None:
                self._compiler.archived.load_kernels(module)
            elif (
                module._allow_aot_compile
                and envs.VLLM_USE_AOT_COMPILE
                and not envs.VLLM_DISABLE_COMPILE_CACHE
            ):
                self._load_from_vllms_cache(module)

    def _load_from_vllms_cache(self, module: Any) -> None:
        self._is_early = True
        try:
            module()  # it looks in the cache before it looks at its arguments
        finally:
            self._is_early = False

    def load_function(self, original: Any, module: Any, path: str) -> Any:
        """It takes the place of vLLM's own loading of a model that was compiled ahead of time."""
        if self._is_early:
            self._functions[id(module), path] = original(module, path)
            raise _compiling.Stop
        loaded = self._functions.get((id(module), path))
        self._functions.clear()
        return loaded or original(module, path)
