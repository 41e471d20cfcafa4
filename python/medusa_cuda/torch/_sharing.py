"""Finds an object that a stage's result would copy, although something else still refers to the original.

Later changes to the original would not reach the copy. The method is the garbage collector's: an object has
an owner outside the result if it has more references than the result's own objects account for.
"""

import collections
import enum
import functools
import gc
import inspect
import sys
import types
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch

from medusa_cuda.torch import _code, _paths

CALLABLES = (types.MethodType, types.BuiltinMethodType, functools.partial)  # these hold what they act on
_LINKS = (tuple, frozenset, types.BuiltinMethodType)  # `copied` does not list these
_CONSTANTS = (enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format, range, slice)


def _constant_variables(function: types.FunctionType) -> Iterator[int]:
    """Yields the ids of a closure's variables that no code assigns, such as a decorator's parameter."""
    names = function.__qualname__.partition(".<locals>")[0].split(".")
    path = (("module", function.__globals__.get("__name__")), *(("member", name) for name in names))
    outermost: Any = _paths.resolve({}, path)
    code = getattr(inspect.unwrap(outermost), "__code__", None)
    if code is not None and function.__code__ in _code.with_inner(code):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        yield from (id(cell) for name, cell in cells if name not in _paths.variables_in(code)[1])


def _can_change(thing: Any) -> bool:
    if type(thing) is types.FunctionType:
        return bool(vars(thing))
    is_frozen = getattr(getattr(type(thing), "__dataclass_params__", None), "frozen", False)
    return not is_frozen and not isinstance(thing, (*CALLABLES, *_LINKS, *_CONSTANTS))


def _parts(thing: Any, copied: Collection[int]) -> list[Any]:
    """An object's table of attributes counts even where pickle has been given a copy of it."""
    table = _paths.attributes(thing)
    return [
        one
        for one in ([] if _paths.is_tensor(thing) else gc.get_referents(thing))
        if id(one) in copied or issubclass(type(one), _LINKS) or one is table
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
    shared += (one for one in found if weakref.getweakrefcount(one) and not _paths.is_tensor(one))
    seen = set(map(id, shared))
    exempt = set(map(id, map(_paths.attributes, found)))
    exempt.update(
        cell for one in found if type(one) is types.FunctionType for cell in _constant_variables(one)
    )
    for thing in shared:
        if id(thing) not in exempt and _can_change(thing):
            return "variable" if type(thing) is types.CellType else type(thing).__qualname__
        parts = [one for one in _parts(thing, copied) if id(one) not in seen]
        seen.update(map(id, parts))
        shared += parts
    return None
