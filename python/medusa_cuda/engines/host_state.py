"""Notices what a forward pass changes in Python's objects, which a skipped pass would leave as they were."""

import contextlib
import enum
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from medusa_cuda import api
from medusa_cuda.engines import module_state
from medusa_cuda.torch import _clock, _paths

ITSELF = "itself"  # in place of a kind of step, for what an object holds besides members
# Earlier graphs lead to the first. The second are operators, which look up their overloads at first use.
_SKIPPED = ("medusa_cuda.torch._pools", "torch._ops")
_MOST_ELEMENTS = 4096  # of a tensor or an array on the host, for its contents to be compared
_SCALARS = frozenset(_paths.SCALARS)

Members = Iterator[tuple[str, Iterable[tuple[object, object]]]]


class State(dict[tuple[_paths.Path, str], dict[Any, Any]]):
    """For each object's path and each kind of step from it, a summary of the member at each name, key or
    index. The summary of a number or a text is its value, and that of another object is its type."""

    identities: dict[_paths.Path, int]  # of the object at each path


class _IsValue(dict[type, bool]):
    def __missing__(self, kind: type) -> bool:
        return self.setdefault(kind, kind in _SCALARS or issubclass(kind, (enum.Enum, _paths.View)))


@functools.cache
def _none_by_default(kind: Any) -> set[str]:
    inherited = {name: one for base in reversed(kind.__mro__) for name, one in vars(base).items()}
    return {name for name, one in inherited.items() if one is None and not name.startswith("__")}


def _items(thing: Any) -> Members:
    kind: Any = type(thing)
    if issubclass(kind, dict):
        items = list(dict.items(thing))
        others = "".join(f"{hash(key)} " for key, _ in items if type(key) not in _SCALARS)
        yield ITSELF, [("length", len(items)), ("other keys", others)]
        yield "key", [item for item in items if type(item[0]) in _SCALARS]
    elif issubclass(kind, (list, set)):
        yield ITSELF, [("length", len(thing))]
    if kind in (list, tuple):
        yield "index", enumerate(thing)
    elif _paths.is_tensor(thing) and thing.numel() != 0:  # an empty tensor has no state
        is_small = thing.is_cpu and thing.numel() <= _MOST_ELEMENTS
        yield ITSELF, [("view", _paths.view_of(thing)), ("values", is_small and repr(thing.tolist()))]
    elif kind.__name__ == "ndarray" and thing.size <= _MOST_ELEMENTS:
        yield ITSELF, [("values", thing.tobytes())]


def _members(thing: Any) -> Members:
    kind: Any = type(thing)
    if issubclass(kind, (types.ModuleType, type)):
        yield "member", module_state.variables(thing)
        return
    yield from _items(thing)
    if kind is types.FunctionType:
        yield "cell", [(name, _paths.take(thing, ("cell", name))) for name in thing.__code__.co_freevars]
    if kind not in _paths.CONTAINERS:
        # To set an attribute to its class's default of None changes nothing.
        own, defaults = list(_paths.attributes(thing).items()), _none_by_default(kind)
        yield (
            "attribute",
            [one for one in own if one[1] is not None or one[0] not in defaults] if defaults else own,
        )
        # msgspec's records have fields in place of slots.
        if fields := (*getattr(kind, "__struct_fields__", ()), *_paths.slots(kind)):
            yield "slot", [(name, getattr(thing, name, None)) for name in fields]


def take(roots: Mapping[str, object], *, like: State | None = None) -> State:
    """Covers what `roots` lead to, and the variables of the modules and classes that those objects come from.

    With `like`, those are the modules and classes of that earlier state. It keeps no object alive.
    """
    is_value = _IsValue()
    with _clock.examining():
        things = list(_paths.walk(roots, skipping=_SKIPPED))
        if like is None:
            owners = module_state.owners({type(thing) for _, thing in things})
        else:
            owners = [path for path, how in like if how == "member"]
        things += module_state.walk(owners, known={id(thing) for _, thing in things})
        state = State(
            ((path, how), {key: one if is_value[type(one)] else type(one) for key, one in members})
            for path, thing in things
            if type(thing) not in _paths.CONTAINERS or thing
            for how, members in _members(thing)
        )
        state.identities = {path: id(thing) for path, thing in things}
        return state


def _differs(was: Mapping[object, object], now: Mapping[object, object], key: object) -> bool:
    """Lists compare their items by identity first, so a NaN that has stayed is no change."""
    return [was.get(key, _paths.MISSING)] != [now.get(key, _paths.MISSING)]


def changes(before: State, after: State) -> list[_paths.Path]:
    """Returns the paths at which the two states differ, the shortest first."""
    changed = []
    for path, how in () if before == after else after | before:
        was, now = before.get((path, how), {}), after.get((path, how), {})
        keys = (key for key in was | now if _differs(was, now, key))
        changed += [path if how == ITSELF else (*path, (how, key)) for key in keys]
    return sorted(dict.fromkeys(changed), key=len)


def change_between(before: State, after: State) -> str | None:
    """Returns the shortest path at which the two states differ."""
    with _clock.examining():
        changed = changes(before, after)
    return _paths.describe(changed[0]) if changed else None


@contextlib.contextmanager
def unchanged(roots: Mapping[str, object]) -> Iterator[None]:
    """Put it around a stage's forward pass. The stage always runs if that changes what `roots` lead to."""
    if api.get_mode() != api.Mode.RECORD:
        yield
        return
    before = take(roots)
    yield
    if (path := change_between(before, take(roots, like=before))) is not None:
        api.always_run(f"its forward pass changes {path}")
