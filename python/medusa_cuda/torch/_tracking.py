"""The modules and tensors that the program has asked to be watched."""

import collections
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from medusa_cuda import api
from medusa_cuda.api import Range
from medusa_cuda.torch import _config, _layout, _listed, _paths, _support

_NOWHERE = Range(1, 1)  # a name cannot be taken back

_tracked: dict[str, "weakref.ref[Any]"] = {}
_unnamed: list[str] = []  # their buffers are named at the next stage, by when they are on the GPU
_named: dict[str, Range] = {}  # where each named tensor is
# The last results of `names_outside` whose tensors were all in place. Many stages share one such list.
_unmoved: collections.deque[object] = collections.deque(maxlen=4)
_excused: dict[str, Range] = {}  # names that the library now knows by their ranges at capture
# Maps a buffer's name with all its keys shown, which the rules of `_listed` use, to its name in `_named`.
_listed_names: dict[str, str] = {}
_positions = 0
_has_staged = False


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
        _note_classes(name, leaf)


def _name_buffer(name: str, thing: object) -> None:
    view = _paths.view_of(thing)
    if view is not None and view.address != 0:
        _named[name] = Range(view.address, extent(thing))
        _unmoved.clear()
        _excused.pop(name, None)
        api.name_buffer(name, *_named[name])


def names_outside(layout: _layout.Layout, used: list[Range]) -> list[tuple[str, int, int]]:
    """Returns the named tensors that lie in no block which a stage uses. `used` is sorted."""
    blocks = layout.blocks_used(used)
    return [
        (name, *addresses)
        for name, addresses in _named.items()
        if blocks.isdisjoint(layout.overlapping(addresses)) and not _layout.any_overlap([addresses], used)
    ]


def _excuse(unused: Sequence[tuple[str, int, int]]) -> None:
    """The library makes a stage miss if any named buffer has moved. A tensor that the stage does not use may
    move or be absent, so the library is given the range that it had at capture."""
    moved: dict[str, Range] = {}
    if not any(one is unused for one in _unmoved):
        moved = {name: Range(at, size) for name, at, size in unused if _named.get(name) != (at, size)}
        if not moved:
            _unmoved.append(unused)
    for name in _excused.keys() - moved.keys():
        api.name_buffer(name, *_named.get(name, _NOWHERE))
    for name, addresses in moved.items():
        api.name_buffer(name, *addresses)
    _excused.clear()
    _excused.update(moved)


def _note_classes(name: str, thing: object) -> None:
    kinds = {type(thing)}
    for path, one in _paths.walk({name: thing}):
        _listed.note_tracked(path, one, has_staged=_has_staged)
        if issubclass(type(one), torch.nn.Module):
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


def declare(unused: Sequence[tuple[str, int, int]]) -> None:
    """Names the tracked tensors before a stage. `unused` is what `names_outside` gave at capture."""
    global _has_staged
    _has_staged = True
    live = roots() if _unnamed else {}
    for name in _unnamed:
        for path, thing in _paths.walk({name: live.get(name)}):
            if _paths.is_tensor(thing):
                shown, whole = _paths.describe(path), _paths.describe(path, shows_all_keys=True)
                _name_buffer(shown, thing)
                if shown != whole:
                    _listed_names[whole] = shown
    _unnamed.clear()
    while _listed.is_chosen and _listed_names:
        whole, shown = _listed_names.popitem()
        if shown in _named:
            api.name_buffer(whole, *_named[shown])
    _excuse(unused)


def extent(tensor: Any) -> int:
    """The bytes from a tensor's first element to its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())
