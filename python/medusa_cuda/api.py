"""Medusa's C API, call for call. As in C, nothing is linked, and without the preload the calls do nothing.

A failed call raises `MedusaError`. The `get` calls return None for a key that was not restored.
"""

import array
import contextlib
import ctypes
import enum
import functools
import os
import select
import sys
import traceback
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any, NamedTuple


class MedusaError(RuntimeError):
    """A call was misused, or the driver refused it. A miss is never an error."""


class Mode(enum.IntEnum):
    NORMAL = 0
    RECORD = 1
    RESTORE = 2
    CHECK = 3


class Outcome(enum.IntEnum):
    NONE = 0
    SAVED = 1
    RESTORED = 2
    ALWAYS_RUNS = 3
    MISS = 4


class Range(NamedTuple):
    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size


class _CRange(ctypes.Structure):
    _fields_ = (("address", c_ulonglong), ("bytes", c_size_t))


_NOT_FOUND = 1
_LARGE_CONDITION_BYTES = 1 << 20
_UNUSED_KEY = "#none"
_ANSWER_BYTES, _ANSWER_FLOAT64 = 0, 2
_Allgather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)
_BYTES_OUT = (c_char_p, POINTER(c_void_p), POINTER(c_size_t))
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "always_run": (c_char_p,),
    "begin_answers": (POINTER(c_int),),
    "bind_event": (c_char_p, c_void_p),
    "copy_graph": (c_char_p, POINTER(c_void_p)),
    "fail_condition": (c_char_p,),
    "get_condition": _BYTES_OUT,
    "get_graph": (c_char_p, POINTER(c_void_p)),
    "get_mode": (POINTER(c_int),),
    "get_outcome": (POINTER(c_int),),
    "get_value": _BYTES_OUT,
    "is_noise": (c_char_p, POINTER(c_int)),
    "launch_graph": (c_char_p, c_void_p),
    "list_memory": (c_int, POINTER(POINTER(_CRange)), POINTER(c_size_t)),
    "mark_scratch": (c_ulonglong, c_size_t),
    "mark_weights": (c_ulonglong, c_size_t),
    "name_buffer": (c_char_p, c_ulonglong, c_size_t),
    "note_cache": (c_char_p, c_int),
    "put_answer": (c_char_p, c_int, c_char_p, c_size_t, c_uint),
    "put_condition": (c_char_p, c_char_p, c_size_t),
    "put_graph": (c_char_p, c_void_p, c_ulonglong),
    "put_value": (c_char_p, c_char_p, c_size_t),
    "ready": (),
    "set_config": (c_char_p, c_char_p),
    "set_ranks": (c_int, c_int, _Allgather, c_void_p),
    "set_stage_time": (c_ulonglong,),
    "skip_replays": (),
    "stage_begin": (c_char_p, POINTER(c_int)),
    "stage_end": (c_int,),
    "unmark_scratch": (c_ulonglong, c_size_t),
    "wait_in_event_queries": (c_int,),
}
_lasting_failures: list[str] = []
_allgathers: list[object] = []  # the library may call any of them until the process ends


@functools.cache
def _library() -> ctypes.CDLL | None:
    process = ctypes.CDLL(None)
    if not hasattr(process, "medusa_stage_begin"):
        return None
    for name, parameters in _PARAMETERS.items():
        if not hasattr(process, f"medusa_{name}"):
            log(f"this start is a normal one: libmedusa.so is too old, and has no medusa_{name}.")
            return None
        getattr(process, f"medusa_{name}").argtypes = parameters
    process.medusa_last_error.restype = c_char_p
    return process


def _call(name: str, *arguments: object) -> bool:
    """Returns whether the call was made and found what it was asked for."""
    library = _library()
    if library is None:
        return False
    status = getattr(library, f"medusa_{name}")(*arguments)
    if status > _NOT_FOUND:
        raise MedusaError(library.medusa_last_error().decode(errors="replace"))
    return bool(status == 0)


def _text(text: str) -> bytes:
    if "\0" in text:
        raise ValueError(f"{text!r} has a zero character, which the C API cannot take")
    return text.encode(errors="backslashreplace")


def _get_bytes(name: str, key: str) -> bytes | None:
    data, size = c_void_p(), c_size_t()
    return ctypes.string_at(data, size.value) if _call(name, _text(key), byref(data), byref(size)) else None


def _get_handle(name: str, key: str) -> int | None:
    handle = c_void_p()
    _call(name, _text(key), byref(handle))
    return handle.value


def _get_number(name: str, *arguments: object) -> int:
    number = c_int()
    _call(name, *arguments, byref(number))
    return number.value


def _list_memory(which: int) -> list[Range]:
    ranges, count = POINTER(_CRange)(), c_size_t()
    _call("list_memory", which, byref(ranges), byref(count))
    return [Range(ranges[i].address, ranges[i].bytes) for i in range(count.value)]


def _has_room(descriptor: int) -> bool:
    """Waits up to a second for the reader of a full pipe."""
    watched = select.poll()
    watched.register(descriptor, select.POLLOUT)
    return [events for _, events in watched.poll(1000)] == [select.POLLOUT]


def log(message: str) -> None:
    """Writes one line to standard error, as the library does, unless that is closed or broken."""
    line = f"medusa: {' '.join(message.splitlines())}\n"
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is None:
            return
        if sys.stderr is not sys.__stderr__:
            sys.stderr.write(line)
            sys.stderr.flush()
        # A file that Python has opened on a closed descriptor 2 is not inheritable. The line bypasses
        # Python's buffer, where it would stay after a failure and change the exit status to 120.
        elif os.get_inheritable(2) and _has_room(2):
            os.write(2, line.encode(errors="backslashreplace"))


def is_preloaded() -> bool:
    return _library() is not None


def set_config(key: str, value: str) -> None:
    _call("set_config", _text(key), _text(value))


def name_buffer(name: str, address: int, size: int) -> None:
    _call("name_buffer", _text(name), address, size)


def bind_event(name: str, event: int) -> None:
    _call("bind_event", _text(name), event)


def set_ranks(rank: int, world_size: int, allgather: Callable[[bytes], list[bytes]]) -> None:
    """`allgather` takes this rank's bytes, and returns those of every rank in order."""

    def gather(_context: int, send: int, receive: int, size: int) -> int:
        try:
            parts = allgather(ctypes.string_at(send, size))
            if [len(part) for part in parts] != [size] * world_size:
                raise ValueError(
                    f"the all-gather did not return {size} bytes from each of {world_size} ranks"
                )
            ctypes.memmove(receive, b"".join(parts), size * world_size)
        except BaseException:  # nothing may unwind through C
            traceback.print_exc()
            return 1
        return 0

    _allgathers.append(_Allgather(gather))
    _call("set_ranks", rank, world_size, _allgathers[-1], None)


def stage_begin(name: str) -> bool:
    """Returns whether the stage was restored."""
    if _lasting_failures:
        _call("fail_condition", _text(_lasting_failures[0]))
    return _get_number("stage_begin", _text(name)) != 0


def stage_end(succeeded: bool = True) -> None:
    _call("stage_end", int(succeeded))


def mark_scratch(address: int, size: int) -> None:
    _call("mark_scratch", address, size)


def unmark_scratch(address: int, size: int) -> None:
    _call("unmark_scratch", address, size)


def put_graph(key: str, graph: int, instantiate_flags: int = 0) -> None:
    _call("put_graph", _text(key), graph, instantiate_flags)


def put_value(key: str, data: bytes) -> None:
    _call("put_value", _text(key), data, len(data))


def get_graph(key: str) -> int | None:
    """Returns a `CUgraphExec` that Medusa owns."""
    return _get_handle("get_graph", key)


def launch_graph(key: str, stream: int) -> bool:
    """Launches a restored graph, even one that cannot be built. Returns False if the key was not restored."""
    return _call("launch_graph", _text(key), stream)


def copy_graph(key: str) -> int | None:
    """Returns a `CUgraph` that the caller owns."""
    return _get_handle("copy_graph", key)


def get_value(key: str) -> bytes | None:
    return _get_bytes("get_value", key)


def ready() -> None:
    _call("ready")


def get_mode() -> Mode:
    return Mode(_get_number("get_mode"))


def get_outcome() -> Outcome:
    return Outcome(_get_number("get_outcome"))


def memory_used() -> list[Range]:
    return _list_memory(0)


def memory_allocated() -> list[Range]:
    return _list_memory(1)


def always_run(reason: str) -> None:
    _call("always_run", _text(reason))


def put_condition(key: str, data: bytes) -> None:
    _call("put_condition", _text(key), data, len(data))


def get_condition(key: str) -> bytes | None:
    condition = _get_bytes("get_condition", key)
    if condition is not None and len(condition) > _LARGE_CONDITION_BYTES:
        _get_bytes("get_condition", _UNUSED_KEY)  # the library keeps its own copy until the next such call
    return condition


def fail_condition(reason: str) -> None:
    _call("fail_condition", _text(reason))


def fail_later_stages(reason: str) -> None:
    """Like `fail_condition`, but it still holds if the next stages are ones that always run."""
    fail_condition(reason)
    _lasting_failures.append(reason)


def is_noise(name: str) -> bool:
    return _get_number("is_noise", _text(name)) != 0


def wait_in_event_queries(enabled: bool) -> None:
    _call("wait_in_event_queries", int(enabled))


def set_stage_time(seconds: float) -> None:
    _call("set_stage_time", round(max(seconds, 0) * 1e6))


def begin_answers() -> bool:
    """Returns whether `medusa capture` compares this start, and so wants answers."""
    return _get_number("begin_answers") != 0


def put_answer(key: str, answer: bytes | Sequence[float], *, eager: bool = False) -> None:
    """Bytes must be equal in a restored start. Numbers may differ by a little if normal starts do."""
    if isinstance(answer, bytes | bytearray):
        kind, data = _ANSWER_BYTES, bytes(answer)
    else:
        kind, data = _ANSWER_FLOAT64, array.array("d", answer).tobytes()
    _call("put_answer", _text(key), kind, data, len(data), int(eager))


def mark_weights(address: int, size: int) -> None:
    _call("mark_weights", address, size)


def skip_replays() -> None:
    _call("skip_replays")


def note_cache(variable: str | None, *, was_filled: bool) -> None:
    _call("note_cache", None if variable is None else _text(variable), int(was_filled))
