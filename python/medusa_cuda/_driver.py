"""The few driver calls that the package makes itself, mostly for restored graphs."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_ulonglong, c_void_p

from medusa_cuda.api import MedusaError

_WORKING_NODES = (0, 1, 2)  # the values of CUgraphNodeType for a kernel, a copy and a fill
_ORDERING_NODES = (5, 6, 7)  # for an empty node, a wait for an event and the recording of one


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    status = getattr(_library(), name)(*arguments)
    if status != 0:
        text = c_char_p()
        _library().cuGetErrorName(status, byref(text))
        raise MedusaError(f"{name} failed with {(text.value or b'an unknown error').decode()} ({status})")


def current_context() -> int:
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    return context.value or 0


@contextlib.contextmanager
def _inside(context: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", c_void_p(context))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def instantiate_flags(executable: int) -> int:
    flags = c_ulonglong()
    _call("cuGraphExecGetFlags", c_void_p(executable), byref(flags))
    return flags.value


def disable_nodes(graph: int, executable: int) -> bool:
    """Makes a launch of `executable` do no work. Returns False if `graph` has a node that still would."""
    count, kind = c_size_t(), c_int()
    _call("cuGraphGetNodes", c_void_p(graph), None, byref(count))
    nodes = (c_void_p * count.value)()
    if count.value != 0:
        _call("cuGraphGetNodes", c_void_p(graph), nodes, byref(count))
    for node in map(c_void_p, nodes):
        _call("cuGraphNodeGetType", node, byref(kind))
        if kind.value in _WORKING_NODES:
            _call("cuGraphNodeSetEnabled", c_void_p(executable), node, 0)
        elif kind.value not in _ORDERING_NODES:
            return False
    return True


def zero(address: int, size: int, stream: int) -> None:
    _call("cuMemsetD8Async", c_ulonglong(address), c_ubyte(0), c_size_t(size), c_void_p(stream))


def free(context: int, address: int) -> None:
    with _inside(context):
        _call("cuMemFree_v2", c_ulonglong(address))
