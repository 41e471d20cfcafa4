"""Walks from a stage's roots, and takes what lies inside modules from an earlier walk if that is unchanged.

Nearly all that a stage can reach is inside the model, and a program rarely changes that between stages. The
result is always the same as that of a whole walk.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from medusa_cuda.torch._guard import Guard
from medusa_cuda.torch._paths import Roots
from medusa_cuda.torch._values import MOST_OBJECTS, Opened, Rank, Split, Walk, digest


def whole_digest(table: Mapping[str, str]) -> str:
    return digest("\0".join((*table, *table.values())))


class Rules(NamedTuple):
    """The arguments of a `Walk` that say how it reads objects."""

    methods: Sequence[str]
    names: Sequence[str] | None
    opens_libraries: bool


class Table:
    def __init__(self, entries: dict[str, str]) -> None:
        self.entries = entries
        self.whole = whole_digest(entries)
        self.matches: str | None = None  # a saved table's digest, from which this one differs only by noise


class Found(NamedTuple):
    outer: Table
    inner: Table
    streams: dict[str, torch.cuda.Stream]


def _modules(split: Split) -> list[Opened]:
    return [one for one in split.opened[0] if issubclass(type(one.thing), torch.nn.Module)]


def _place(one: Opened) -> tuple[object, ...]:
    return id(one.thing), *one[1:]


def _is_before(rank: Rank, other: Rank) -> bool:
    return (len(rank), rank) < (len(other), other)


class _Inside:
    """What a whole walk has found inside modules. It keeps none of the program's objects alive."""

    def __init__(self, rules: Rules, left_out: Sequence[str], walk: Walk, split: Split, table: Table) -> None:
        modules, (outer, inner) = _modules(split), split.opened
        self._rules, self._table = rules, table
        self._methods, self._names = set(rules.methods), None if rules.names is None else set(rules.names)
        self._guard = Guard(walk, [one.thing for one in modules], [*modules, *inner])
        self._modules = list(map(_place, modules))
        self._prefixes = tuple(one.path for one in modules)
        self._left_out = self._inner_paths(left_out)
        # An object that both sides refer to is described by the side that comes to it first.
        self._ranks = {id(one.thing): one.rank for one in inner if type(one.thing) is not tuple}
        self._seen = {identity: walk.seen[identity] for identity in self._ranks}
        self._borrowed_ids = {id(one.thing) for one in outer} & split.met_again[1].keys()
        self._borrowed = self._borrowed_from(walk, split)

    def _borrowed_from(self, walk: Walk, split: Split) -> list[object]:
        """Describes the outer objects that the modules refer to."""
        borrowed = (one for one in split.opened[0] if id(one.thing) in self._borrowed_ids)
        return [(_place(one), walk.seen.get(id(one.thing))) for one in borrowed]

    def _inner_paths(self, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if path.startswith(self._prefixes)]

    def around(self, rules: Rules, left_out: Sequence[str], roots: Roots) -> Found | None:
        """Walks only outside the modules. Returns None if a whole walk could find something else."""
        if rules != self._rules or self._inner_paths(left_out) != self._left_out:
            return None
        split = Split(enters_modules=False)
        walk = Walk(
            self._methods, self._names, set(left_out), opens_libraries=rules.opens_libraries, split=split
        )
        walk.seen.update(self._seen)
        modules = _modules(split) if len(walk.run(roots).seen) < MOST_OBJECTS else None
        if modules is None or list(map(_place, modules)) != self._modules:
            return None
        if self._borrowed_from(walk, split) != self._borrowed:
            return None
        for identity, holder in split.met_again[0].items():
            if identity in self._ranks and _is_before(holder, self._ranks[identity][:-1]):
                return None
        if not self._guard.holds([one.thing for one in modules]):
            return None
        return Found(Table(walk.table), self._table, walk.streams | self._guard.streams)


_inside: _Inside | None = None
_whole_walks = 0  # since the last time that `_inside` saved one


def find(rules: Rules, left_out: Sequence[str], roots: Roots) -> Found:
    global _inside, _whole_walks
    if _inside is not None and (found := _inside.around(rules, left_out, roots)) is not None:
        _whole_walks = 0
        return found
    split, names = Split(), None if rules.names is None else set(rules.names)
    walk = Walk(set(rules.methods), names, set(left_out), opens_libraries=rules.opens_libraries, split=split)
    found = Found(Table(walk.run(roots).table), Table(split.inner_table), walk.streams)
    _inside, _whole_walks = None, _whole_walks + 1
    # A program that changes its model before every stage pays for a guard ever more rarely.
    if _whole_walks.bit_count() == 1 and len(walk.seen) < MOST_OBJECTS:
        with contextlib.suppress(LookupError):
            _inside = _Inside(rules, left_out, walk, split, found.inner)
    return found
