"""The modules and tensors that the program has asked to be watched."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from medusa_cuda import api
from medusa_cuda.torch import _config, _paths

_tracked: dict[str, "weakref.ref[Any]"] = {}
_unnamed: list[str] = []  # their buffers are named at the next stage, by when they are on the GPU
_positions = 0
_has_staged = False
# What tracked modules held when they were tracked: their classes, and numbers such as `eps`.
facts: dict[str, str] = {}


def _leaves(name: str, thing: object) -> Iterator[tuple[str, object]]:
    if type(thing) in (list, tuple, dict):
        items = thing.items() if isinstance(thing, Mapping) else enumerate(thing)  # type: ignore[arg-type]
        for key, item in items:
            if item is not None:
                yield from _leaves(f"{name}[{key!r}]", item)
    else:
        yield name, thing


def track(*things: object, **named: object) -> None:
    """Names the buffers of modules, tensors, and other objects that hold tensors, and adds their classes'
    source to the config. Lists and dicts of these will do too. It keeps nothing alive.

    Unnamed ones are known by the order of the calls.
    """
    global _positions
    given = {f"{type(thing).__name__}#{_positions + i}": thing for i, thing in enumerate(things)} | named
    references = {}
    for name, leaf in (leaf for item in given.items() for leaf in _leaves(*item)):
        try:
            references[name] = weakref.ref(leaf)
        except TypeError:
            raise TypeError(f"{name} is a {type(leaf).__name__}, which cannot be tracked") from None
    _positions += len(things)
    if api.get_mode() == api.Mode.NORMAL:
        return
    _tracked.update(references)
    _unnamed.extend(references)
    for name, reference in references.items():
        _note_facts(name, reference())


def _note_facts(name: str, thing: object) -> None:
    # A whole number may count calls, which a skipped stage does not make.
    numbers = (bool, float) if _has_staged else (bool, float, int)
    kinds = {type(thing)}
    for path, module in _paths.walk({name: thing}):
        if not issubclass(type(module), torch.nn.Module):
            continue
        kinds.add(type(module))
        where = _paths.describe(path)
        facts[f"the class of {where}"] = type(module).__qualname__
        for key, item in _paths.attributes(module).items():
            if type(item) in numbers and not key.startswith("_") and key != "training":
                facts[f"{where}.{key}"] = repr(item)
    _config.cover_modules(sorted({base.__module__ for kind in kinds for base in kind.__mro__[:-1]}))


def roots() -> dict[str, object]:
    return {name: thing for name, reference in _tracked.items() if (thing := reference()) is not None}


def training() -> str:
    """Which tracked modules are in training mode. Their children nearly always follow them."""
    return str([name for name, thing in roots().items() if _paths.attributes(thing).get("training") is True])


def declare() -> None:
    """Tells the library, before a stage."""
    global _has_staged
    _has_staged = True
    live = roots()
    for name in _unnamed:
        for path, thing in _paths.walk({name: live.get(name)}):
            view = _paths.view_of(thing)
            if view is not None and view.address != 0:
                api.name_buffer(_paths.describe(path), view.address, extent(thing))
    _unnamed.clear()


def extent(tensor: Any) -> int:
    """The bytes from a tensor's first element to its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())
