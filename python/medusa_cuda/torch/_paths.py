"""Names for the objects that a stage can reach, which mean the same in another start.

A path begins at a root, such as the stage's callable, and follows closures, globals, attributes and items.
Only stored references are followed: no property or other code of the program runs.
"""

import collections
import dis
import enum
import functools
import hashlib
import importlib
import itertools
import operator
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch

from medusa_cuda.torch._sources import is_installed

Step = tuple[str, Any]
Path = tuple[Step, ...]
Roots = Mapping[str, object]

MISSING = object()
SCALARS = (type(None), bool, int, float, complex, str, bytes)
_OPAQUE = (*SCALARS, type, types.ModuleType, torch.dtype, torch.device, enum.Enum)
_MOST_OBJECTS = 200_000
_WORD = re.compile(r"[A-Za-z]{0,20}\d{0,4}")
_METHODS = ("forward", "__call__")
CONTAINERS = frozenset((dict, list, tuple, set))  # they have no attributes

# An engine's plugin names its compilers here. What they keep is large, and differs in a cold start.
skipped_packages: tuple[str, ...] = ()


class View(NamedTuple):
    """What a kernel's arguments take from a tensor."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} with strides {list(self.strides)} at {self.address:#x}"


def is_tensor(thing: object) -> bool:
    return issubclass(type(thing), torch.Tensor)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def view_of(thing: Any) -> View | None:
    """For a tensor whose memory a kernel can use."""
    if not is_tensor(thing):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        try:
            if thing.is_cuda or (thing.is_cpu and thing.is_pinned()):
                return View(thing.data_ptr(), tuple(thing.shape), thing.stride(), _name_of(thing.dtype))
        except RuntimeError:  # sparse, nested and wrapper tensors have no memory of their own
            pass
    return None


def attributes(thing: object) -> Mapping[str, object]:
    try:
        found = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


@functools.cache
def slots(kind: Any) -> dict[str, Any]:
    if kind is types.MethodType:
        return {name: vars(kind)[name] for name in ("__self__", "__func__")}
    if kind is functools.partial:
        return {name: vars(kind)[name] for name in ("func", "args", "keywords")}
    if kind is types.FunctionType:
        return {name: vars(kind)[name] for name in ("__defaults__", "__kwdefaults__")}
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


@functools.cache
def variables_in(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that it reads, and the globals and cells that it assigns."""
    read, assigned = [], set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            read.append(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            assigned.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = variables_in(constant)
            read += inner[0]
            assigned |= inner[1]
    return tuple(dict.fromkeys([*read, *sorted(assigned)])), frozenset(assigned)


def is_own_function(thing: Any) -> bool:
    return type(thing) is types.FunctionType and not is_installed(thing.__code__.co_filename)


def _method(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


@functools.cache
def _methods(kind: Any) -> list[Step]:
    return [("method", name) for name in _METHODS if type(_method(kind, name)) is types.FunctionType]


def is_plain_key(key: object) -> bool:
    return type(key) in SCALARS or (type(key) is tuple and all(map(is_plain_key, key)))


@functools.lru_cache(maxsize=4096)
def _is_name(text: str) -> bool:
    return all(map(_WORD.fullmatch, re.split(r"[._/]", text)))


def is_shown(key: object) -> bool:
    """A dictionary's key can be a secret, so a path shows only keys made of short words and numbers."""
    if type(key) is tuple:
        return all(map(is_shown, key))
    return _is_name(key) if type(key) is str else type(key) in SCALARS and type(key) is not bytes


@functools.lru_cache(maxsize=4096)
def _key_digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


def without_secrets(path: Path) -> Path:
    """Returns a path to the same object, with a digest in place of each key that could be a secret."""
    return tuple(
        ("key digest", _key_digest(key)) if how == "key" and not is_shown(key) else (how, key)
        for how, key in path
    )


def _members(thing: Any, opaque: Mapping[type, bool], *, is_root: bool) -> list[tuple[Step, object]]:
    """Returns what `thing` refers to. A large model has 100,000 members, so this makes no call for most."""
    kind: Any = type(thing)
    found: list[tuple[Step, object]] = []
    if kind is types.FunctionType:
        steps: list[Step] = [("cell", name) for name in thing.__code__.co_freevars]
        if is_root or is_own_function(thing):
            steps += (("global", name) for name in variables_in(thing.__code__)[0])
        found = [(step, take(thing, step)) for step in steps]
    elif issubclass(kind, dict):
        found = [
            (("key", key) if type(key) is str or is_plain_key(key) else ("place", place), item)
            for place, (key, item) in enumerate(list(dict.items(thing)))
            if not opaque[type(item)]
        ]
    elif issubclass(kind, (list, tuple)):
        items = (list if issubclass(kind, list) else tuple).__iter__(thing)
        found = [(("index", index), item) for index, item in enumerate(items) if not opaque[type(item)]]
    if kind not in CONTAINERS:
        found += [
            (("attribute", name), item)
            for name, item in list(attributes(thing).items())
            # Each module has a dozen empty tables of hooks.
            if not opaque[type(item)] and (type(item) is not collections.OrderedDict or item)
        ]
        found += [(("slot", name), take(thing, ("slot", name))) for name in slots(kind)]
    return found


def contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def take(thing: Any, step: Step) -> object:
    how, key = step
    try:
        match how:
            case "attribute":
                return attributes(thing)[key]
            case "key":
                return dict.get(thing, key, MISSING)
            case "key digest":
                items = list(dict.items(thing))
                return next(
                    (one for its, one in items if is_plain_key(its) and _key_digest(its) == key), MISSING
                )
            case "index":
                return (list if issubclass(type(thing), list) else tuple).__getitem__(thing, key)
            case "place":
                return next(itertools.islice(dict.values(thing), key, None), MISSING)
            case "slot":
                return slots(cast(Any, type(thing)))[key].__get__(thing)
            case "method":
                return _method(type(thing), key)
            case "cell":
                return thing.__closure__[thing.__code__.co_freevars.index(key)].cell_contents
            case "closure":  # the variable itself, and not its value
                return thing.__closure__[thing.__code__.co_freevars.index(key)]
            case "module":
                is_script = key == "__mp_main__"  # multiprocessing imports the script under this name
                return importlib.import_module("__main__" if is_script else key)
            case "wrapped":  # by staticmethod or classmethod
                return thing.__func__
            case "member":  # of a module or a class
                return vars(thing)[key]
            case "global":
                return thing.__globals__[key]
            case _:
                return thing[key]  # a root
    except (AttributeError, ImportError, LookupError, TypeError, ValueError):
        return MISSING


def resolve(roots: Roots, path: Path) -> object:
    """The object at `path`, or MISSING."""
    thing: object = roots
    for step in path:
        thing = take(thing, step)
    return thing


def shorten(paths: Iterable[Path]) -> list[tuple[int, Path]]:
    """Each as the number of steps that it shares with the one before, and the rest. A model's share most."""
    shortened = []
    previous: Path = ()
    for path in paths:
        shared = sum(itertools.takewhile(bool, map(operator.eq, previous, path)))
        shortened.append((shared, path[shared:]))
        previous = path
    return shortened


def resolve_all(roots: Roots, shortened: Iterable[tuple[int, Path]]) -> Iterator[tuple[Path, object]]:
    path: Path = ()
    things: list[object] = [roots]
    for shared, rest in shortened:
        path = path[:shared] + rest
        del things[shared + 1 :]
        for step in rest:
            things.append(take(things[-1], step))
        yield path, things[-1]


class _Opaque(dict[type, bool]):
    """Says for each type whether a walk stays out of its objects."""

    def __init__(self, packages: tuple[str, ...]) -> None:
        self._packages = packages

    def __missing__(self, kind: type) -> bool:
        is_skipped = str(kind.__module__).startswith(self._packages)
        is_part_of_model = issubclass(kind, (torch.nn.Module, torch.Tensor))
        return self.setdefault(kind, issubclass(kind, _OPAQUE) or (is_skipped and not is_part_of_model))


def walk(
    roots: Roots, *, into_methods: bool = False, skipping: tuple[str, ...] = ()
) -> Iterator[tuple[Path, object]]:
    """Each object once, by its shortest path. A tensor comes once for each holder: tied ones may part.

    It stays out of objects whose classes are from `skipped_packages`, or from the packages in `skipping`.
    """
    waiting: collections.deque[tuple[Path, object]] = collections.deque(
        ((("root", name),), thing) for name, thing in roots.items()
    )
    opaque = _Opaque((*skipped_packages, *skipping))
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        path, thing = waiting.popleft()
        kind: Any = type(thing)
        if id(thing) in seen:
            if is_tensor(thing):
                yield path, thing
            continue
        if thing is MISSING or opaque[kind] or (kind is collections.OrderedDict and not thing and path[1:]):
            continue
        seen.add(id(thing))
        yield path, thing
        if kind in CONTAINERS and not thing:
            continue
        waiting += [((*path, step), one) for step, one in _members(thing, opaque, is_root=len(path) == 1)]
        if into_methods:
            waiting += [((*path, step), take(thing, step)) for step in _methods(kind)]


def describe(path: Path, *, shows_all_keys: bool = False) -> str:
    """As the program would write it: `model.layers[0].weight`."""
    text = ""
    in_module_table = False
    for how, key in path if shows_all_keys else without_secrets(path):
        if how == "key digest":
            text += f"[key {key[:8]}]"
        elif how in ("root", "cell", "closure", "global", "module") or key == "__self__":
            text = "self" if key == "__self__" else key
        elif how == "attribute" and key in ("_modules", "_parameters", "_buffers"):
            in_module_table = True
            continue
        elif how in ("attribute", "slot", "method", "member", "wrapped") or in_module_table:
            text += f".{key}"
        else:
            text += f"[{key!r}]" if how != "place" else f"[item {key}]"
        in_module_table = False
    return text


class ReachableTensor(NamedTuple):
    path: Path
    view: View
    tensor: "weakref.ref[torch.Tensor]"


class Inventory:
    """What could be reached at one moment. It keeps nothing alive, since that would move later tensors."""

    def __init__(self, roots: Roots, visit: Callable[[Path, object], None] | None = None) -> None:
        self._roots = roots
        self._paths: dict[int, Path] = {}
        self.tensors: list[ReachableTensor] = []
        self.generators: list[tuple[Path, torch.Generator]] = []
        for path, thing in walk(roots, into_methods=True):
            self._paths.setdefault(id(thing), path)
            if visit is not None:
                visit(path, thing)
            if type(thing) in CONTAINERS:
                continue
            if (view := view_of(thing)) is not None:
                self.tensors.append(ReachableTensor(path, view, weakref.ref(thing)))
            elif type(thing) is torch.Generator:
                self.generators.append((path, thing))
            elif type(thing) is types.FunctionType:
                for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
                    self._paths.setdefault(id(cell), (*path, ("closure", name)))

    def path_of(self, thing: object) -> Path | None:
        """If `thing` was reachable, and is still in the same place."""
        path = self._paths.get(id(thing))
        return path if path is not None and resolve(self._roots, path) is thing else None

    def name_at(self, addresses: tuple[int, int]) -> str | None:
        start, size = addresses
        return next(
            (describe(one.path) for one in self.tensors if 0 <= one.view.address - start < size), None
        )
