"""Saves the functions in a stage's result, such as the calls between the pieces of a breakable graph.

A function with a name is found again by that name, also beneath its decorators. Any other is saved as its
code and its variables. Archives name the helpers in `OWN`, so those cannot be moved or renamed.
"""

import importlib
import itertools
import marshal
import sys
import types
from typing import Any

from medusa_cuda.torch import _paths
from medusa_cuda.torch._paths import Path

_MOST_WRAPPERS = 64  # objects that are searched for a function, from the one that has its name


def path_by_name(thing: Any) -> Path | None:
    """Returns the path from a module to `thing`, which is a module or a function."""
    if isinstance(thing, types.ModuleType):
        return (("module", thing.__name__),) if sys.modules.get(thing.__name__) is thing else None
    if thing.__module__ not in sys.modules:
        return None
    path: Path = (("module", thing.__module__), *(("member", one) for one in thing.__qualname__.split(".")))
    named = _paths.resolve({}, path)
    if isinstance(named, (staticmethod, classmethod)):
        path, named = (*path, ("wrapped", "__func__")), named.__func__
    beneath = itertools.islice(_paths.walk({"": named}), _MOST_WRAPPERS)
    return next((path + steps[1:] for steps, one in beneath if one is thing), None)


def _new_function(code: bytes, module: str, cells: tuple[types.CellType, ...] | None) -> Any:
    return types.FunctionType(marshal.loads(code), vars(importlib.import_module(module)), closure=cells)


def _set_attributes(thing: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(thing, name, value)


def _new_cell() -> types.CellType:
    return types.CellType()


def reduced(thing: Any) -> Any:
    """Returns how to pickle a closure or one of its variables, or NotImplemented for anything else."""
    if type(thing) is types.CellType:
        contents = _paths.contents(thing)
        state = {} if contents is _paths.MISSING else {"cell_contents": contents}
        return _new_cell, (), state, None, None, _set_attributes
    if type(thing) is not types.FunctionType or thing in OWN:
        return NotImplemented
    module = thing.__globals__.get("__name__", "")
    if _paths.attributes(sys.modules.get(module)) is not thing.__globals__:
        return NotImplemented  # pickle then says that it cannot find it
    names = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
    state = {name: getattr(thing, name) for name in names} | vars(thing)
    made_from = marshal.dumps(thing.__code__), module, thing.__closure__
    return _new_function, made_from, state, None, None, _set_attributes


OWN = (_new_function, _set_attributes, _new_cell)  # these are pickled as usual
