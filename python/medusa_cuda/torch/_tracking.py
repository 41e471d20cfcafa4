"""The modules and tensors that the program has asked to be watched."""

import collections
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from medusa_cuda import api
from medusa_cuda.torch import _config, _paths, _support

_ATTENTION = "_attn_implementation_internal"  # of the configs of transformers' models

_tracked: dict[str, "weakref.ref[Any]"] = {}
_unnamed: list[str] = []  # their buffers are named at the next stage, by when they are on the GPU
_positions = 0
_has_staged = False
# What tracked modules held when they were tracked: their classes, and numbers such as `eps`.
facts: dict[str, str] = {}


def _leaves(name: str, thing: object) -> Iterator[tuple[str, object]]:
    if type(thing) in (list, tuple, dict, collections.OrderedDict, types.GeneratorType):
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
    leaves = dict(leaf for item in given.items() for leaf in _leaves(*item))
    references = {}
    for name, leaf in leaves.items():
        try:
            references[name] = weakref.ref(leaf)
        except TypeError:
            raise TypeError(f"{name} is a {type(leaf).__name__}, which cannot be tracked") from None
    _positions += len(things)
    if api.get_mode() == api.Mode.NORMAL or _support.missing_seam() is not None:
        return
    _tracked.update(references)
    _unnamed.extend(references)
    for name, leaf in leaves.items():
        _name_buffer(name, leaf)  # a view that was made for this call is gone by the next stage
        _note_facts(name, leaf)


def _name_buffer(name: str, thing: object) -> None:
    view = _paths.view_of(thing)
    if view is not None and view.address != 0:
        api.name_buffer(name, view.address, extent(thing))


def _settings_of(thing: object, numbers: tuple[type, ...]) -> Iterator[tuple[str, str]]:
    words = (*getattr(type(thing), "__constants__", ()), _ATTENTION)  # other text may be a path
    for key, item in _paths.attributes(thing).items():
        kind = type(item)
        if (kind is str and key in words) or (
            (kind in numbers or (kind is tuple and item and all(type(one) in numbers for one in item)))  # type: ignore[attr-defined]
            and not key.startswith("_")
            and key != "training"
        ):
            yield key, repr(item)


def _note_facts(name: str, thing: object) -> None:
    # A whole number may count calls, which a skipped stage does not make.
    numbers = (bool, float) if _has_staged else (bool, float, int)
    kinds = {type(thing)}
    for path, one in _paths.walk({name: thing}):
        is_module = issubclass(type(one), torch.nn.Module)
        if is_module or _ATTENTION in _paths.attributes(one):
            where = _paths.describe(path)
            facts[f"the class of {where}"] = type(one).__qualname__
            facts.update((f"{where}.{key}", text) for key, text in _settings_of(one, numbers))
        if is_module:
            kinds.add(type(one))
    _config.cover(sorted({base for kind in kinds for base in kind.__mro__[:-1]}, key=repr))


def roots() -> dict[str, object]:
    return {name: thing for name, reference in _tracked.items() if (thing := reference()) is not None}


def weights() -> Iterator[torch.Tensor]:
    """The parameters and registered buffers that can be reached from tracked objects."""
    found: list[Any] = []
    for _, thing in _paths.walk(roots()):
        if issubclass(type(thing), torch.nn.Parameter):
            found.append(thing)
        elif issubclass(type(thing), torch.nn.Module):
            tables: Any = _paths.attributes(thing)
            found += (one for name in ("_parameters", "_buffers") for one in tables.get(name, {}).values())
    for tensor in {id(one): one for one in found if _paths.is_tensor(one)}.values():
        yield tensor
        if _paths.view_of(tensor) is None:  # a quantized weight may keep its bytes in tensors that it wraps
            yield from (one for one in _paths.attributes(tensor).values() if isinstance(one, torch.Tensor))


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
            if _paths.is_tensor(thing):
                _name_buffer(_paths.describe(path), thing)
    _unnamed.clear()


def extent(tensor: Any) -> int:
    """The bytes from a tensor's first element to its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())
