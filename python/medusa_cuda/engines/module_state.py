"""The variables of modules and classes, in which a forward pass can leave state that no object leads to.

An engine has thousands of modules, which would take too long to compare around each pass. So only those near
the model are watched: the modules that define its objects' classes, and those that these import from.
"""

import functools
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from medusa_cuda.torch import _code, _paths
from medusa_cuda.torch._paths import Path

_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, property, staticmethod)

# `plugin.Start` names the packages here whose variables say nothing of the model, such as its settings'.
skipped_packages: tuple[str, ...] = ()


def _is_watched(module: object) -> bool:
    return (
        type(module) is str
        and module in sys.modules
        and not _code.is_framework(module)
        and not module.startswith((*skipped_packages, *_paths.skipped_packages))
    )


@functools.cache
def _with_imports(module: str) -> tuple[str, ...]:
    imported = (
        _paths.attributes(one).get("__name__") if issubclass(type(one), types.ModuleType) else one.__module__
        for one in list(_paths.attributes(sys.modules[module]).values())
        if issubclass(type(one), (types.ModuleType, types.FunctionType, type))
    )
    return (module, *map(str, filter(_is_watched, dict.fromkeys(imported))))


def owners(kinds: Iterable[type]) -> list[Path]:
    """Returns the paths of the modules and classes to watch for objects of these types."""
    classes = {base for kind in kinds for base in kind.__mro__ if _is_watched(base.__module__)}
    modules = {name for kind in classes for name in _with_imports(kind.__module__)}
    paths: list[Path] = [(("module", name),) for name in sorted(modules)]
    for kind in sorted(classes, key=repr):
        path = (("module", kind.__module__), *(("member", name) for name in kind.__qualname__.split(".")))
        if _paths.resolve({}, path) is kind:
            paths.append(path)
    return paths


def variables(owner: Any) -> list[tuple[str, object]]:
    """Returns the members of a module or a class that hold data, or a function of another name."""
    return [
        (name, one)
        for name, one in list(vars(owner).items())
        if (not issubclass(type(one), _CODE) or (type(one) is types.FunctionType and one.__name__ != name))
        and not name.startswith("__")
    ]


def walk(paths: Iterable[Path], known: Collection[int]) -> Iterator[tuple[Path, object]]:
    """Yields these modules and classes, and the containers and objects in their variables, but none deeper.

    It leaves out the objects whose ids are `known`.
    """
    seen = set(known)
    for path in paths:
        if (owner := _paths.resolve({}, path)) is _paths.MISSING:
            continue
        yield path, owner
        for name, value in variables(owner):
            is_data = issubclass(type(value), (dict, list, set, tuple)) or _paths.is_tensor(value)
            if (is_data or _is_watched(type(value).__module__)) and id(value) not in seen:
                seen.add(id(value))
                yield (*path, ("member", name)), value
