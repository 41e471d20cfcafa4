"""The library's calls for this package alone, which tell how a start went. Without them, these do nothing."""

import ctypes
import json
from collections.abc import Callable
from typing import Any, NamedTuple

_Take = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_Reword = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


class Tally(NamedTuple):
    stages: dict[str, int]  # how many had each outcome
    # Of the first miss. Before any stage, they tell why the archive cannot be used, if it has been asked for.
    reason: str | None = None
    message: str | None = None


class Change(NamedTuple):
    """A config value that differs from the capture's. None means that a start has no such key."""

    key: str
    was: str | None
    now: str | None


class Miss(NamedTuple):
    reason: str
    cause: str  # in the library's words
    changes: list[Change]


def _call(name: str, *arguments: object) -> None:
    if (function := getattr(ctypes.CDLL(None), f"medusa_package_{name}", None)) is not None:
        function(*arguments)


def tally() -> Tally:
    found: list[bytes] = []
    _call("tally", _Take(found.append))
    return Tally(**json.loads(found[0])) if found else Tally({})


def decline(reason: str | None, message: str = "") -> None:
    """Writes the report of a start that a plugin has left. None says that another process has done so."""
    _call("decline", reason and reason.encode(), message.encode(errors="backslashreplace"))


_kept: dict[str, Any] = {}  # what the library holds pointers to


def reword_misses(reword: Callable[[Miss], str]) -> None:
    """`reword` is asked for the cause of a miss inside `stage_begin`, so it must make no Medusa call."""

    def answer(facts: bytes) -> int | None:
        try:
            given = json.loads(facts)
            cause = reword(Miss(given["reason"], given["cause"], [Change(*one) for one in given["config"]]))
            _kept["cause"] = ctypes.create_string_buffer(cause.encode(errors="backslashreplace"))
        except Exception:  # the library's own words then stand
            return None
        return ctypes.addressof(_kept["cause"])

    _kept["function"] = _Reword(answer)
    _call("reword_misses", _kept["function"])
