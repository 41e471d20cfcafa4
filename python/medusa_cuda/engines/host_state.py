"""Notices what a forward pass changes in Python's objects, which a skipped pass would leave as they were."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any

from medusa_cuda.torch import _clock, _paths

State = dict[_paths.Path, object]

_OWN = ("attribute", "medusa_pool")  # leads from earlier graphs to Medusa's own records
_MOST_ELEMENTS = 4096  # of a tensor on the host, for its contents to be compared


def _members(thing: Any) -> Iterable[tuple[_paths.Step, object]]:
    if issubclass(type(thing), dict):
        yield from (
            (("key", key), one) for key, one in list(dict.items(thing)) if type(key) in _paths.SCALARS
        )
    elif type(thing) in (list, tuple):
        yield from ((("index", index), one) for index, one in enumerate(thing))
    yield from ((("attribute", name), one) for name, one in list(_paths.attributes(thing).items()))
    for name in getattr(type(thing), "__struct_fields__", ()):  # msgspec's records
        yield ("attribute", name), getattr(thing, name, None)


def _summary(thing: Any) -> object:
    kind = type(thing)
    if kind in _paths.SCALARS or issubclass(kind, enum.Enum):
        return repr(thing)
    if _paths.is_tensor(thing):
        is_small = thing.is_cpu and thing.numel() <= _MOST_ELEMENTS
        return _paths.view_of(thing), repr(thing.tolist()) if is_small else None
    return kind, len(thing) if issubclass(kind, (dict, list, set)) else None


def take(roots: Mapping[str, object]) -> State:
    """It keeps none of the objects alive."""
    with _clock.examining():
        things = ((path, thing) for path, thing in _paths.walk(roots) if _OWN not in path)
        return {(*path, step): _summary(one) for path, thing in things for step, one in _members(thing)}


def change_between(before: State, after: State) -> str | None:
    with _clock.examining():
        changed = (path for path in after | before if before.get(path) != after.get(path))
        path = min(changed, key=len, default=None)
    return None if path is None else _paths.describe(path)
