"""Notices what a forward pass changes in Python's objects, which a skipped pass would leave as they were."""

import contextlib
import enum
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from medusa_cuda import api
from medusa_cuda.torch import _clock, _paths

# For each object's path, and each kind of step from it, a summary of the member at each name, key or index.
State = dict[tuple[_paths.Path, str], dict[object, object]]

_ITSELF = "itself"  # in place of a kind of step, for what an object holds besides members
# Earlier graphs lead to the first. The second are operators, which look up their overloads at first use.
_SKIPPED = ("medusa_cuda.torch._pools", "torch._ops")
_MOST_ELEMENTS = 4096  # of a tensor on the host, for its contents to be compared
_SCALARS = frozenset(_paths.SCALARS)


class _IsValue(dict[type, bool]):
    def __missing__(self, kind: type) -> bool:
        return self.setdefault(kind, kind in _SCALARS or issubclass(kind, (enum.Enum, _paths.View)))


@functools.cache
def _none_by_default(kind: Any) -> set[str]:
    inherited = {name: one for base in reversed(kind.__mro__) for name, one in vars(base).items()}
    return {name for name, one in inherited.items() if one is None and not name.startswith("__")}


def _members(thing: Any) -> Iterator[tuple[str, Iterable[tuple[object, object]]]]:
    kind: Any = type(thing)
    if issubclass(kind, (dict, list, set)):
        yield _ITSELF, [("length", len(thing))]
    if issubclass(kind, dict):
        yield "key", [item for item in list(dict.items(thing)) if type(item[0]) in _SCALARS]
    elif kind in (list, tuple):
        yield "index", enumerate(thing)
    elif _paths.is_tensor(thing) and thing.numel() != 0:  # an empty tensor has no state
        is_small = thing.is_cpu and thing.numel() <= _MOST_ELEMENTS
        yield _ITSELF, [("view", _paths.view_of(thing)), ("values", is_small and repr(thing.tolist()))]
    if kind not in _paths.CONTAINERS:
        # To set an attribute to its class's default of None changes nothing.
        own, defaults = list(_paths.attributes(thing).items()), _none_by_default(kind)
        yield (
            "attribute",
            [one for one in own if one[1] is not None or one[0] not in defaults] if defaults else own,
        )
        if fields := getattr(kind, "__struct_fields__", ()):  # msgspec's records
            yield "slot", [(name, getattr(thing, name, None)) for name in fields]


def take(roots: Mapping[str, object]) -> State:
    """It keeps none of the objects alive."""
    is_value = _IsValue()
    with _clock.examining():
        return {
            (path, how): {key: one if is_value[type(one)] else type(one) for key, one in members}
            for path, thing in _paths.walk(roots, skipping=_SKIPPED)
            if type(thing) not in _paths.CONTAINERS or thing
            for how, members in _members(thing)
        }


def _differs(was: Mapping[object, object], now: Mapping[object, object], key: object) -> bool:
    """Lists compare their items by identity first, so a NaN that has stayed is no change."""
    return [was.get(key, _paths.MISSING)] != [now.get(key, _paths.MISSING)]


def change_between(before: State, after: State) -> str | None:
    """Returns the shortest path at which the two states differ."""
    with _clock.examining():
        if before == after:
            return None
        changed = []
        for path, how in after | before:
            was, now = before.get((path, how), {}), after.get((path, how), {})
            keys = (key for key in was | now if _differs(was, now, key))
            changed += [path if how == _ITSELF else (*path, (how, key)) for key in keys]
    return _paths.describe(min(changed, key=len)) if changed else None


@contextlib.contextmanager
def unchanged(roots: Mapping[str, object]) -> Iterator[None]:
    """Put it around a stage's forward pass. The stage always runs if that changes what `roots` lead to."""
    if api.get_mode() != api.Mode.RECORD:
        yield
        return
    before = take(roots)
    yield
    if (path := change_between(before, take(roots))) is not None:
        api.always_run(f"its forward pass changes {path}")
