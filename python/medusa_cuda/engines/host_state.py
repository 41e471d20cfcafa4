"""Notices what a forward pass changes in Python's objects, which a skipped pass would leave as they were."""

import collections
import contextlib
import enum
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from medusa_cuda import api
from medusa_cuda.engines import module_state
from medusa_cuda.torch import _clock, _paths

ITSELF = "itself"  # in place of a kind of step, for what an object holds besides members
# Earlier graphs lead to the first. The second are operators, which look up their overloads at first use.
_SKIPPED = ("medusa_cuda.torch._pools", "torch._ops")
_MOST_ELEMENTS = 4096  # of a tensor or an array on the host, for its contents to be compared
_SCALARS = frozenset(_paths.SCALARS)
_VALUES = (enum.Enum, _paths.View, torch.dtype, torch.device)

Members = Iterator[tuple[str, Iterable[tuple[object, object]]]]


class Other(NamedTuple):
    """The summary of a member that is no plain value. The state has its contents under its own path."""

    kind: type
    identity: int  # of a class, a module or a function's code, which have no contents there


class State(dict[tuple[_paths.Path, str], dict[Any, Any]]):
    """For each object's path and each kind of step from it, a summary of the member at each name, key or
    index. The summary of a plain value, such as a number or a text, is that value."""

    identities: dict[_paths.Path, int]  # of the object at each path
    members: dict[tuple[_paths.Path, str], dict[Any, int]]  # of each member that is no plain value


class _Summaries(dict[type, Any]):
    """Has None for a type of plain values, and for another type the function that sums up its objects."""

    def __missing__(self, kind: type) -> Any:
        same = Other(kind, 0)
        if (
            kind in _SCALARS
            or issubclass(kind, _VALUES)
            or any(one.__name__ == "generic" for one in kind.__mro__)
        ):
            self[kind] = None  # the last are NumPy's numbers
        elif issubclass(kind, (type, types.ModuleType, types.FunctionType)):
            self[kind] = lambda one: Other(kind, id(one.__code__ if kind is types.FunctionType else one))
        else:
            self[kind] = lambda _: same
        return self[kind]


@functools.cache
def _none_by_default(kind: Any) -> set[str]:
    inherited = {name: one for base in reversed(kind.__mro__) for name, one in vars(base).items()}
    return {name for name, one in inherited.items() if one is None and not name.startswith("__")}


def _digest(things: Iterable[object]) -> int:
    return hash(tuple(one if type(one) in _SCALARS and one == one else type(one) for one in things))


def _items(thing: Any) -> Members:
    kind: Any = type(thing)
    if issubclass(kind, dict):
        items = list(dict.items(thing))
        others = [item for item in items if not _paths.is_plain_key(item[0])]
        digest = _digest(one for key, value in others for one in (hash(key), value))
        yield ITSELF, [("length", len(items)), ("other items", digest)]
        yield "key", [item for item in items if _paths.is_plain_key(item[0])] if others else items
    elif issubclass(kind, (list, tuple)):
        yield ITSELF, [("length", len(thing))]
        yield "index", enumerate((list if issubclass(kind, list) else tuple).__iter__(thing))
    elif issubclass(kind, (set, frozenset)):
        yield ITSELF, [("items", hash(frozenset(thing)))]
    elif issubclass(kind, collections.deque):
        yield ITSELF, [("items", _digest(thing))]
    elif _paths.is_tensor(thing) and thing.numel() != 0:  # an empty tensor has no state
        is_small = thing.is_cpu and thing.layout == torch.strided and thing.numel() <= _MOST_ELEMENTS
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

    `like` is an earlier state, whose modules and classes are then used. A state keeps no object alive.
    """
    summaries = _Summaries()
    with _clock.examining():
        things = list(_paths.walk(roots, skipping=_SKIPPED))
        if like is None:
            owners = module_state.owners({type(thing) for _, thing in things})
        else:
            owners = [path for path, how in like if how == "member"]
        things += module_state.walk(owners, known={id(thing) for _, thing in things})
        state = State()
        state.identities, state.members = {path: id(thing) for path, thing in things}, {}
        for path, thing in things:
            for how, members in _members(thing) if type(thing) not in _paths.CONTAINERS or thing else ():
                table = state[path, how] = dict(members)
                others = {key: one for key, one in table.items() if summaries[type(one)] is not None}
                if others:
                    table.update((key, summaries[type(one)](one)) for key, one in others.items())
                    state.members[path, how] = {key: id(one) for key, one in others.items()}
        return state


def _differs(was: Mapping[object, object], now: Mapping[object, object], key: object) -> bool:
    """Lists compare their items by identity first, so a NaN that has stayed is no change."""
    return [was.get(key, _paths.MISSING)] != [now.get(key, _paths.MISSING)]


def changes(before: State, after: State) -> list[_paths.Path]:
    """Returns the paths at which the two states differ, the shortest first."""
    if before == after and before.members == after.members:
        return []
    # A change elsewhere can give an object another shortest path. It is still compared with itself.
    earlier_paths = {identity: path for path, identity in reversed(before.identities.items())}
    remaining = set(after.identities.values())
    changed = []
    for path, how in after | before:
        identity, was_at = after.identities.get(path), path
        if identity is None and before.identities[path] in remaining:
            continue
        if identity != before.identities.get(path):
            was_at = earlier_paths.get(identity or 0, path)
        was, now = before.get((was_at, how), {}), after.get((path, how), {})
        keys = [key for key in was | now if _differs(was, now, key)] if was != now else []
        # A member that is now another of the earlier objects has changed, even if the two are alike.
        members = before.members.get((was_at, how), {})
        for key, one in after.members.get((path, how), {}).items():
            if members.get(key, one) != one and one in earlier_paths:
                keys.append(key)
        changed += [path if how == ITSELF else (*path, (how, key)) for key in keys]
    return sorted(dict.fromkeys(changed), key=len)


def change_between(before: State, after: State) -> str | None:
    """Returns the shortest path at which the two states differ."""
    with _clock.examining():
        changed = changes(before, after)
    return _paths.describe(changed[0]) if changed else None


@contextlib.contextmanager
def examined() -> Iterator[None]:
    """Put it around work on an engine's objects. If that fails, the stage always runs."""
    try:
        with _clock.examining():
            yield
    except Exception as error:
        api.always_run(f"the Python objects of its forward pass could not be examined: {error!r}")


@contextlib.contextmanager
def unchanged(roots: Mapping[str, object]) -> Iterator[None]:
    """Put it around a stage's forward pass. The stage always runs if that changes what `roots` lead to."""
    if api.get_mode() != api.Mode.RECORD:
        yield
        return
    with examined():
        before = take(roots)
    yield
    with examined():
        if (path := change_between(before, take(roots, like=before))) is not None:
            api.always_run(f"its forward pass changes {path}")
