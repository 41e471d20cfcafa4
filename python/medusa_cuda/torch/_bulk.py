"""Reads thousands of references with no Python bytecode for each of them."""

import ctypes
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def identities(things: Iterable[object]) -> bytes:
    """Returns the `id` of each thing. CPython's tuples are arrays of those, so this is one copy."""
    items = tuple(things)
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def picker(places: Sequence[int]) -> Picker:
    """Returns a function that takes the items at these places out of a list."""
    if len(places) == 1:
        return operator.itemgetter(slice(places[0], places[0] + 1))
    return operator.itemgetter(*places) if places else lambda _: ()


def joined(collections: Iterable[Iterable[Any]]) -> list[Any]:
    return functools.reduce(operator.iadd, collections, [])


def attribute_tables(things: Iterable[object]) -> list[Any]:
    """Returns each thing's `__dict__`, without running its code. It raises AttributeError if one has none."""
    return list(map(object.__getattribute__, things, repeat("__dict__")))
