"""Inputs of a stage that no path leads to: replaced functions of PyTorch, and the constants of code that
runs only through a class's constructor, a registered operator or the like."""

import functools
import sys
import types
from collections.abc import Collection

import torch

from medusa_cuda.torch import _bulk, _code, _may_differ, _paths, _sources
from medusa_cuda.torch._values import digest

_OWNERS = {"torch": torch, "torch.nn.functional": torch.nn.functional, "torch.Tensor": torch.Tensor}
_last_search: tuple[list[bytes], dict[str, object]] = [], {}


def _is_foreign(thing: object) -> bool:
    if type(thing) is types.FunctionType:
        return not _sources.is_framework_file(thing.__code__.co_filename)
    is_foreign_object = callable(thing) and not _code.is_framework(str(type(thing).__module__))
    return type(thing) is functools.partial or (is_foreign_object and not isinstance(thing, type))


def replaced_functions(names: Collection[str]) -> dict[str, object]:
    """Returns what has replaced PyTorch's operators, and its functions with these names."""
    global _last_search
    identities = [_bulk.identities(vars(owner).values()) for owner in _OWNERS.values()]
    if identities != _last_search[0]:
        tables = {name: dict(vars(owner)) for name, owner in _OWNERS.items()}
        found = ((f"{owner}.{name}", one) for owner, table in tables.items() for name, one in table.items())
        _last_search = identities, {path: one for path, one in found if _is_foreign(one)}
    replaced = _last_search[1].items()
    return {path: one for path, one in replaced if path.rpartition(".")[2] in names or path.endswith("__")}


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _paths.SCALARS


def constant(module: str, name: str) -> str | None:
    """Returns the digest of a module's global, or None if that module is not loaded."""
    if module not in sys.modules:
        return None
    value = _paths.attributes(sys.modules[module]).get(name, _paths.MISSING)
    return digest(ascii(value)) if _is_constant(value) else "no constant"


def constants_read(
    ran: Collection[types.CodeType], *, reached: Collection[types.CodeType]
) -> list[tuple[str, str, str]]:
    """Returns the module, name and digest of each global number or text that the program's own code read,
    where no walk has reached that code, and no code assigns the global."""
    own = [code for code in ran if _code.is_own(code) and not code.co_filename.startswith("<")]
    walked = {id(inner) for code in reached for inner in _code.with_inner(code)}
    unreached = [code for code in own if id(code) not in walked and code.co_name != "<module>"]
    if not unreached:
        return []
    assigned = {name for code in (*own, *reached) for name in _paths.variables_in(code)[1]}
    modules = {_sources.loaded_file(name): name for name in list(sys.modules) if name != "__mp_main__"}
    found = set()
    for code in unreached:
        if (module := modules.get(code.co_filename)) is None:
            continue
        for name in set(_paths.variables_in(code)[0]) - assigned:
            value = _paths.attributes(sys.modules[module]).get(name, _paths.MISSING)
            if (
                _is_constant(value)
                and not name.startswith("__")
                and not _may_differ.covers_value(name, value)
            ):
                found.add((module, name, digest(ascii(value))))
    return sorted(found)
