"""The list of what may differ between two starts without changing a result."""

import os
import re
import socket
import time

_PLACE = re.compile(
    r"(^|_)(path|dir|directory|folder|file|filename|root|home|cache|prefix)s?$", re.IGNORECASE
)
_ADDRESS = re.compile(
    r"(^|_)(host|hostname|addr|address|ip|url|uri|endpoint|pod|node)(_?name)?$", re.IGNORECASE
)
_NUMBER = re.compile(
    r"(^|_)((port|pid|ppid|tid|local_rank|(process|thread)_id(ent)?|(gpu|device)_(id|index|number))s?|gpu|device)$",
    re.IGNORECASE,
)
_COUNT = re.compile(r"(^|_)(n|num|count|per|max|min|total)_", re.IGNORECASE)
_MOMENT = re.compile(r"time|start|beg[aiu]n|clock|stamp|deadline|now|last|since|_at$|^t\d?$", re.IGNORECASE)
_DURATION = re.compile(r"(^|_)(times?|timings?|seconds|secs|ms|elapsed|durations?|latency|at)$")
_UNIQUE_TEXT = re.compile(
    r"^/[^/]+/|^/tmp$|^\w+://|0x[0-9a-f]{8}|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|^cuda:\d+$|"
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d|^\d+\.\d+\.\d+\.\d+(:\d+)?$"
)
_SURROUNDINGS = re.compile(
    r"MEDUSA_.*|KUBERNETES_.*|LC_.*|LANG(UAGE)?|USER(NAME)?|LOGNAME|LNAME|TERM|COLUMNS|LINES|SHELL|PWD|TZ|"
    r"TE?MP(DIR)?|PYTHON\w*PATH|LD_PRELOAD|\w+_VISIBLE_DEVICES|TORCHELASTIC_.*|CC|CXX|\w+_(THREADS|LOGS?)"
)
_began = time.time() - 3600, time.monotonic() - 3600  # a program may be loading long before it imports this
_declared: set[str] = set()


def may_differ(*names: str) -> None:
    """Says that the attributes, keys, globals and environment variables with these names change no result."""
    if not all(isinstance(name, str) for name in names):
        raise TypeError("may_differ takes the names of attributes, keys or variables, as text")
    _declared.update(names)


def _names_a_place(pattern: re.Pattern[str], name: str) -> bool:
    """`gpu` and `node` name a place, and `num_gpu` and `per_node` do not."""
    return bool(pattern.search(name)) and not _COUNT.search(name)


def _is_clock_reading(name: str, number: float) -> bool:
    is_fine = len(repr(number)) > 12  # a setting is a rounder number
    is_date = any(_began[0] <= number / unit <= time.time() for unit in (1, 1e3, 1e9))
    is_uptime = any(max(_began[1], 100) <= number / unit <= time.monotonic() for unit in (1, 1e9))
    return is_date or (is_fine and is_uptime and bool(_MOMENT.search(name)))


def covers_value(name: str, value: object) -> bool:
    """Whether the value that a recording start has under this name belongs to that start or its machine."""
    if name in _declared:
        return True
    if type(value) is str:
        host = socket.gethostname()
        return bool(
            _UNIQUE_TEXT.search(value)
            or _names_a_place(_ADDRESS, name)
            or (_names_a_place(_NUMBER, name) and value.isdigit())
            or (_PLACE.search(name) and ("/" in value or "." in value))
            or (len(host) > 7 and host in value)
            or (os.getpid() > 99 and re.search(rf"(?<!\d){os.getpid()}(?!\d)", value))
        )
    if type(value) is int:
        is_address = 1 << 46 < value < 1 << 47  # as `id` returns
        is_own_pid = value == os.getpid() and value > 999 and value.bit_count() > 1
        is_time = value < 1 << 63 and value > 0 and _is_clock_reading(name, value)
        is_hash = abs(value) >> 32 != 0 and name.endswith(("hash", "_id"))  # Python salts those of text
        return _names_a_place(_NUMBER, name) or is_hash or is_address or is_own_pid or is_time
    if type(value) is float:
        return _is_clock_reading(name, value) or (len(repr(value)) > 12 and bool(_DURATION.search(name)))
    # The handle of a memory pool is a pair of counters.
    return type(value) is tuple and len(value) == 2 and value[0] is not None and _is_pool(name, value)


def is_timing(path: str, text: str) -> bool:
    """Whether a value that a stage has left, given as its `repr`, is a measurement of time."""
    is_fine_float = re.fullmatch(r"\d+\.\d{9,}(e-\d+)?", text)
    return bool(is_fine_float and any(map(_DURATION.search, re.findall(r"\w+", path)[-2:])))


def _is_pool(name: str, pair: tuple[object, ...]) -> bool:
    return name.lower().endswith(("pool", "handle")) and set(map(type, pair)) == {int} and 0 in pair


def variable(name: str, value: str | None) -> str:
    """The text by which an environment variable is compared."""
    is_place = (value or "").startswith("/") or (_PLACE.search(name) and (value is None or "/" in value))
    if (
        name in _declared
        or _SURROUNDINGS.fullmatch(name)
        or _names_a_place(_ADDRESS, name)
        or _names_a_place(_NUMBER, name)
    ):
        return "any"
    return "any" if is_place else repr(value)
