"""Tells quickly whether the objects that a walk has read are still as it found them.

A guard must keep no tensor alive, since that would move later tensors. So it holds only numbers, text and
classes. It finds the other objects again from the first ones, a level at a time, and at each level it
compares the identities of all that those objects refer to. A new object can have the identity of a dead one.
That hides nothing, because the next level looks at that object's type and members too.
"""

import collections
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from medusa_cuda.torch import _bulk, _paths, _values
from medusa_cuda.torch._values import MODULE_TABLES, Opened, Walk

# A probe looks at many objects of one sort. It returns facts, which must stay equal, and the objects'
# members, which must stay identical.
Probe = Callable[[Sequence[Any]], tuple[object, list[Any]]]

_SCALARS = frozenset(_paths.SCALARS)
_dtype, _shape, _is_cpu = map(operator.attrgetter, ("dtype", "shape", "is_cpu"))


def _empty(things: Sequence[Any]) -> tuple[object, list[Any]]:
    return any(things), []


def _sequences(things: Sequence[Any]) -> tuple[object, list[Any]]:
    return list(map(len, things)), _bulk.joined(things)


def _dicts(things: Sequence[Any]) -> tuple[object, list[Any]]:
    keys = _bulk.identities(_bulk.joined(things))
    return (list(map(len, things)), keys), _bulk.joined(map(dict.values, things))


def _ordered_dicts(things: Sequence[Any]) -> tuple[object, list[Any]]:
    keys = _bulk.identities(_bulk.joined(things))
    return (list(map(len, things)), keys), _bulk.joined(map(collections.OrderedDict.values, things))


class _Attributes:
    """The probe for objects that have the same attributes. It reads only those in `names`, because the time
    goes into fetching objects from memory, and most of a module's attributes are never compared."""

    def __init__(self, names: Sequence[str], *, are_tensors: bool) -> None:
        self.names = names
        self._take = operator.itemgetter(*names) if names else None
        self._are_tensors = are_tensors

    def __call__(self, things: Sequence[Any]) -> tuple[object, list[Any]]:
        tables = _bulk.attribute_tables(things)
        facts: list[object] = [list(map(len, tables)), _bulk.identities(_bulk.joined(tables))]
        if self._are_tensors:
            with torch._C.DisableTorchFunction():
                facts += list(map(_dtype, things)), list(map(_shape, things)), any(map(_is_cpu, things))
        if self._take is None:
            return facts, []
        taken = map(self._take, tables)
        return facts, _bulk.joined(taken) if len(self.names) > 1 else list(taken)

    def tables_among(self, members: list[Any]) -> Iterator[object]:
        """Yields the dictionaries that a walk reads without opening them: a module's tables of its parts, and
        tables of hooks, which it leaves out while they are empty."""
        for place, name in enumerate(self.names):
            for one in members[place :: len(self.names)]:
                is_ordered = type(one) is collections.OrderedDict
                if (is_ordered and not one) or (name in MODULE_TABLES and (is_ordered or type(one) is dict)):
                    yield one


def _classes(things: Sequence[Any]) -> tuple[object, list[Any]]:
    lineages = [one.__mro__ for one in things]
    bases = list({id(base): base for base in _bulk.joined(lineages)}.values())
    tables = list(map(vars, bases))
    members = _bulk.joined(table.values() for table in tables)
    names = [base.__name__ for base in bases], list(map(len, tables)), _bulk.joined(tables)
    return (lineages, names, _bulk.identities(map(type, members))), members


def _probe_for_container(thing: Any) -> Probe | None:
    kind = type(thing)
    if kind in (dict, collections.OrderedDict, list, tuple, set) and not thing:
        return _empty
    if kind in (dict, collections.OrderedDict) and _SCALARS.issuperset(map(type, thing)):
        return _dicts if kind is dict else _ordered_dicts
    return _sequences if kind in (list, tuple) else None


class _Rereading:
    """The probe for objects of the rarer sorts, such as functions."""

    def __init__(self, walk: Walk, opened: Iterable[Opened]) -> None:
        self._walk = walk
        self._contexts = [(one.path, one.in_library) for one in opened]

    def __call__(self, things: Sequence[Any]) -> tuple[object, list[Any]]:
        self._walk.table = {}
        facts: list[object] = [self._walk.table]
        found = []
        for thing, (path, in_library) in zip(things, self._contexts, strict=True):
            summary, members = self._walk.reread(thing, path, in_library=in_library)
            # A reader may make up a number or a text, which is then a new object each time.
            facts.append((summary, [(step, type(one) in _SCALARS and repr(one)) for step, _, one in members]))
            found += [one for _, _, one in members if type(one) not in _SCALARS]
        return facts, found


class _Look(NamedTuple):
    pick: _bulk.Picker  # the objects to look at, from all that the level before has found
    kinds: bytes
    probe: Probe
    facts: object
    members: bytes


class Guard:
    """`opened` is all that `walk` has opened, beginning with `first` or its members.

    It raises `LookupError` if it cannot cover those objects.
    """

    def __init__(self, walk: Walk, first: Sequence[object], opened: Iterable[Opened]) -> None:
        self._walk = walk.twin()
        waiting = {id(one.thing): one for one in opened}
        self._classes = [one.thing for one in waiting.values() if issubclass(type(one.thing), type)]
        self._held: list[object] = []  # so that no other object can get the identity of one of these
        self._levels: list[list[_Look]] = []
        self._tables: set[int] = set()  # see `_Attributes.tables_among`
        self._attribute_probes: dict[object, _Attributes] = {}
        found = [*first, *self._classes]
        while found:
            found = self._add_level(found, waiting)
        self._walk.forget()
        if waiting:
            raise LookupError(f"{next(iter(waiting.values())).path} cannot be found again")

    def _probe_for(self, one: Opened) -> Probe | None:
        """Returns None for an object of a rarer sort, which the walk's own reader has to look at."""
        kind: Any = type(one.thing)
        reader = _values.reader(kind)
        if reader is Walk.read_class:
            return _classes
        is_tensor = reader is Walk.read_tensor and one.text != "tensor" and not one.thing.is_cpu
        is_plain = reader is Walk.read_object and not one.in_library and not _paths.slots(kind)
        if not (is_tensor or is_plain or reader is Walk.read_module):
            return _probe_for_container(one.thing)
        attributes = _paths.attributes(one.thing)
        if type(attributes) is not dict or not (attributes or is_tensor):
            return None
        key = is_tensor, *attributes
        if key not in self._attribute_probes:
            if not _SCALARS.issuperset(map(type, key)):
                return None
            self._attribute_probes[key] = _Attributes(
                self._walk.names_among(attributes), are_tensors=is_tensor
            )
        return self._attribute_probes[key]

    def _add_level(self, things: list[Any], waiting: dict[int, Opened]) -> list[Any]:
        places: dict[Probe | None, list[int]] = collections.defaultdict(list)
        rarer, tables = [], self._tables
        for place, identity in enumerate(map(id, things)):
            one = waiting.pop(identity, None)
            if identity in tables:
                tables.remove(identity)
                if (probe := _probe_for_container(things[place])) is None:
                    raise LookupError("a module's table has unusual keys")
                places[probe].append(place)
            elif one is not None:
                places[probe := self._probe_for(one)].append(place)
                if probe is None:
                    rarer.append(one)
        level, found = [], []
        for probe, its_places in places.items():
            pick, look_at = _bulk.picker(its_places), probe or _Rereading(self._walk, rarer)
            chosen = pick(things)
            facts, members = look_at(chosen)
            kinds = list(map(type, chosen))
            level.append(_Look(pick, _bulk.identities(kinds), look_at, facts, _bulk.identities(members)))
            self._held += (kinds, [one for one in members if type(one) in _SCALARS])
            if isinstance(probe, _Attributes):
                self._held.append(_bulk.joined(_bulk.attribute_tables(chosen)))
                tables.update(map(id, probe.tables_among(members)))
            elif probe in (_dicts, _ordered_dicts):
                self._held.append(_bulk.joined(chosen))
            found += members
        self._levels.append(level)
        return found

    def holds(self, first: Sequence[object]) -> bool:
        """Returns whether nothing has changed. The caller has compared the identities of `first`."""
        self._walk.forget()
        things = [*first, *self._classes]
        for level in self._levels:
            found: list[Any] = []
            for pick, kinds, probe, facts, members in level:
                chosen = pick(things)
                if _bulk.identities(map(type, chosen)) != kinds:
                    return False
                try:
                    facts_now, members_now = probe(chosen)
                except (KeyError, RuntimeError):  # an attribute has gone, or a tensor has no shape now
                    return False
                if facts_now != facts or _bulk.identities(members_now) != members:
                    return False
                found += members_now
            things = found
        return True

    @property
    def streams(self) -> dict[str, torch.cuda.Stream]:
        """The streams that the last look has found."""
        return self._walk.streams
