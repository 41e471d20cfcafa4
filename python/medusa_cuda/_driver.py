"""The few driver calls that the package makes itself, mostly for restored graphs."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_size_t, c_ubyte, c_ulonglong, c_void_p

from medusa_cuda.api import MedusaError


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


def zero(address: int, size: int, stream: int) -> None:
    _call("cuMemsetD8Async", c_ulonglong(address), c_ubyte(0), c_size_t(size), c_void_p(stream))


def free(context: int, address: int) -> None:
    with _inside(context):
        _call("cuMemFree_v2", c_ulonglong(address))
