"""Finds an object that a stage's result would copy, although something else still refers to the original.

Later changes to the original would not reach the copy. The method is the garbage collector's: an object has
an owner outside the result if it has more references than the result's own objects account for.
"""

import collections
import enum
import functools
import gc
import sys
import types
from collections.abc import Collection
from typing import Any

import torch

from medusa_cuda.torch import _paths

_JOINTS = (tuple, frozenset, types.MethodType, types.FunctionType, functools.partial)
_CONSTANTS = (enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format, range, slice)


def _can_change(thing: Any) -> bool:
    if type(thing) is types.CellType:  # a decorator's variable for the function that it wraps stays as it is
        return not isinstance(_paths.contents(thing), (types.FunctionType, type, types.ModuleType))
    is_frozen = getattr(getattr(type(thing), "__dataclass_params__", None), "frozen", False)
    return not is_frozen and not isinstance(thing, (*_JOINTS, *_CONSTANTS))


def _parts(thing: Any, copied: Collection[int]) -> list[Any]:
    """An object's table of attributes counts even where pickle has been given a copy of it."""
    table = _paths.attributes(thing)
    return [
        one
        for one in ([] if _paths.is_tensor(thing) else gc.get_referents(thing))
        if id(one) in copied or type(one) in (tuple, frozenset) or one is table
    ]


def _counted(holder: list[Any], copied: Collection[int]) -> tuple[list[Any], collections.Counter[int]]:
    """Returns the result's objects, and how often they and `holder` refer to each."""
    inside: collections.Counter[int] = collections.Counter()
    found = [holder]
    for thing in found:
        for part in _parts(thing, copied):
            inside[id(part)] += 1
            if inside[id(part)] == 1:
                found.append(part)
    return found[1:], inside


def shared_type(holder: list[Any], copied: Collection[int]) -> str | None:
    """Returns the name of such an object's type.

    `holder` has the only reference to the result, and `copied` has the ids of what pickle saves by value.
    """
    found, inside = _counted(holder, copied)
    found.append([])  # it has only the references that counting makes
    counts = list(map(sys.getrefcount, found))
    shared = [one for one, count in zip(found, counts, strict=True) if count - counts[-1] > inside[id(one)]]
    seen = set(map(id, shared))
    tables = set(map(id, map(_paths.attributes, found)))
    for thing in shared:
        if id(thing) not in tables and _can_change(thing):
            return "variable" if type(thing) is types.CellType else type(thing).__qualname__
        parts = [one for one in _parts(thing, copied) if id(one) not in seen]
        seen.update(map(id, parts))
        shared += parts
    return None
