"""Keeps accidents out of the addresses that PyTorch's allocators give to tensors.

Three things make those addresses differ between equal starts:

- Python's garbage collector frees tensors at moments that depend on how many objects the process has made.
- The GPU's allocator and the pinned one reuse a freed block only if the GPU happens to have finished with it.
- A module that is imported while the default device is a GPU puts its constants there. A forked worker has
  inherited that module from its parent, and a spawned one has not.
"""

import contextlib
import functools
import gc
import threading
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import ModuleType

import torch

from medusa_cuda import api
from medusa_cuda.torch import _layout, _support

_steady_threads: set[int] = set()
_importing = threading.Lock()


@functools.cache
def _import_pool(device: int) -> _layout.PoolId:
    """The pool's first segment is made at once, so that starts have it whether or not imports need it."""
    pool: _layout.PoolId = torch.cuda.graph_pool_handle()
    _layout.import_pools.add(pool)
    with _layout.allocating_in(device, pool):
        torch.empty(1, device=torch.device("cuda", device))
    return pool


@contextlib.contextmanager
def imports_apart() -> Iterator[None]:
    """Tensors that this thread's imports make on the current GPU come from a pool of their own."""
    if _support.obstacle() is not None:
        yield
        return
    device, thread, execute = torch.cuda.current_device(), threading.get_ident(), SourceFileLoader.exec_module
    pool = _import_pool(device)

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        if threading.get_ident() != thread or _importing.locked() or torch.cuda.is_current_stream_capturing():
            return execute(loader, module)
        with _importing, _layout.allocating_in(device, pool):
            return execute(loader, module)

    SourceFileLoader.exec_module = exec_module  # type: ignore[assignment]
    try:
        yield
    finally:
        SourceFileLoader.exec_module = execute  # type: ignore[method-assign]


@contextlib.contextmanager
def steady() -> Iterator[None]:
    """Put it around start-up code that makes buffers which graphs use, once the current device is set.

    Inside, garbage is collected only on request, this thread's queries of CUDA events wait for them, and its
    imports allocate from a pool of their own. Without Medusa it does nothing.
    """
    thread = threading.get_ident()
    if thread in _steady_threads or api.get_mode() == api.Mode.NORMAL or not torch.cuda.is_available():
        yield
        return
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        _steady_threads.add(thread)
        undo.callback(_steady_threads.remove, thread)
        _layout.release_cache(collect=True)
        api.wait_in_event_queries(True)
        undo.callback(api.wait_in_event_queries, False)
        undo.enter_context(imports_apart())
        yield
