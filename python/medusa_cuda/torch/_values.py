"""A table of the host values that a stage can reach, which is the same in two starts if those values are.

The walk follows attributes, items, closures, defaults, the globals that functions read, and classes. It only
reads stored references, so none of the program's code runs. The table is never saved, since any value may be
a secret.
"""

import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import hashlib
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, cast

import torch

from medusa_cuda.torch import _code, _paths, _sources

Place = tuple[int, object]  # the id of an object, and the name or key of one of its members
Member = tuple[str, object, object]  # the text that it adds to a path, its name or key, and its value
# The place of each step of a path among its holder's members. A walk takes short ranks first, then low ones.
Rank = tuple[int, ...]

ORDER = " (its order)"  # ends the path under which the table has the order of a container's keys

_SCALARS = frozenset(_paths.SCALARS)
MOST_OBJECTS = 200_000
_MOST_BYTES = 1 << 16  # of a tensor or array on the host, for its contents to be compared
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_COMPILER_MARKS = ("___", "_dynamo", "_torchdynamo")  # attributes that torch.compile adds to what it traces
_NOT_RUN = frozenset(
    f"__{name}__"
    for name in ["init", "new", "post_init", "init_subclass", "del", "repr", "str", "annotate_func"]
)
# Objects from these packages hold caches, locks and handles. Only their types are compared.
_MACHINERY = re.compile(
    r"medusa_cuda|triton|torch\.(_(?!tensor|ops)|fx|cuda|distributed|utils\.hooks|profiler|backends)|"
    r"_?(logging|thread|queue|io|asyncio|concurrent|multiprocessing|socket|subprocess|tempfile|pathlib|uuid|"
    r"datetime|random|weakrefset|abc|typing|ctypes|os|importlib|frozen_importlib\w*|threading|tqdm)\b"
)
_TRITON_MEMBERS = ("fn", "configs", "kwargs", "values", "num_warps", "num_stages", "num_ctas")
_BY_REPR = (range, slice, bytearray, re.Pattern, torch.dtype, torch.layout, torch.memory_format)
_NAMED = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _flat(thing: Any) -> str:
    """Describes a key or a set's element, which has no path of its own."""
    kind = type(thing)
    if kind in _SCALARS or kind is torch.dtype:
        return repr(thing)
    if issubclass(kind, tuple):
        return f"({','.join(map(_flat, tuple.__iter__(thing)))})"
    if kind in (set, frozenset):
        return f"{{{','.join(sorted(map(_flat, thing)))}}}"
    if issubclass(kind, enum.Enum):
        return str(thing._name_)
    if dataclasses.is_dataclass(kind) and cast(Any, kind).__dataclass_params__.frozen:
        return kind.__qualname__ + _flat(tuple(getattr(thing, one.name) for one in dataclasses.fields(kind)))
    return str((thing if issubclass(kind, (type, types.FunctionType)) else kind).__qualname__)


def is_list_of_names(items: Collection[Any]) -> bool:
    """Returns whether the items are distinct strings, as those of a list that was made from a set are."""
    return all(type(one) is str for one in items) and len(set(items)) == len(items)


class _InOrder(list[Member]):
    """A container's members. Their order gets its own entry in the table, so that it alone can be noise."""


def _key_step(place: int, key: object) -> str:
    """Keys that are addresses of objects differ in each start, so their places stand for them."""
    if type(key) is int and key >> 46 == 1:
        return f"[item {place}]"
    return f"[{_flat(key)}]" if _paths.is_shown(key) else f"[key {digest(_flat(key))[:8]}]"


class Opened(NamedTuple):
    """An object at the first path that leads to it."""

    thing: Any
    path: str
    text: str
    in_library: bool
    rank: Rank


class Split:
    """Makes a walk keep apart what is *inner*, which means that its path goes through a `torch.nn.Module`.

    `opened` and `met_again` are pairs, with the outer first. The latter gives, for each object that a path
    has led to once more, the rank of the first such path's last holder.
    """

    def __init__(self, *, enters_modules: bool = True) -> None:
        self.enters_modules = enters_modules
        self.inner_table: dict[str, str] = {}
        self.opened: tuple[list[Opened], list[Opened]] = [], []
        self.met_again: tuple[dict[int, Rank], dict[int, Rank]] = {}, {}


class Walk:
    """`methods` are the names of the methods to follow. `names` are the attributes to compare, or None for
    all. With `opens_libraries`, all attributes count in objects whose classes are not wholly the program's.
    The walk stays out of the paths in `left_out`.

    `skipped` is given for an engine whose settings are config. Objects and globals of the packages that it
    names are not compared. Nor is the order of names in lists and dictionaries, which engines make from sets.
    """

    def __init__(
        self,
        methods: Collection[str],
        names: Collection[str] | None,
        left_out: Collection[str] = (),
        *,
        opens_libraries: bool = False,
        skipped: tuple[str, ...] | None = None,
        split: Split | None = None,
    ) -> None:
        self.split = split
        self.seen: dict[int, str] = {}  # by the id of an object, the text for further paths to it
        self._skipped = skipped
        self._methods, self._names, self._left_out = methods, names, left_out
        self._opens_libraries = opens_libraries
        self._in_library = False  # among the globals of an installed package
        self.table: dict[str, str] = {}
        self.streams: dict[str, torch.cuda.Stream] = {}
        self.codes: list[types.CodeType] = []

    def admits(self, path: str, place: Place, thing: object, in_library: bool) -> bool:
        """A subclass can override this to look at each member, and to leave it out."""
        return True

    def run(self, roots: Mapping[str, object]) -> "Walk":
        left_out, seen, split = self._left_out, self.seen, self.split
        admits = None if type(self) is Walk else self.admits
        outer_table = self.table
        waiting: collections.deque[tuple[str, object, Iterable[Member], bool, Rank, bool]] = (
            collections.deque(
                [("", None, [(name, name, thing) for name, thing in roots.items()], False, (), False)]
            )
        )
        while waiting and len(seen) < MOST_OBJECTS:
            prefix, holder, members, in_library, rank, is_inner = waiting.popleft()
            table = self.table = split.inner_table if split and is_inner else outer_table
            order = [step for step, _, _ in members] if type(members) is _InOrder else ()
            members = sorted(members, key=operator.itemgetter(0)) if order else members
            for number, (step, key, thing) in enumerate(members):
                path, kind = prefix + step, cast(Any, type(thing))
                while path in table:  # two keys can have one description
                    path += "'"
                if path in left_out or (admits and not admits(path, (id(holder), key), thing, in_library)):
                    continue
                if kind in _SCALARS:
                    table[path] = hex(cast(int, thing)) if kind is int else repr(thing)
                elif self._skipped and _is_from(kind, self._skipped):
                    table[path] = kind.__qualname__
                elif id(thing) in seen:
                    table[path] = seen[id(thing)]
                    if split:
                        split.met_again[is_inner].setdefault(id(thing), rank)
                else:
                    self._in_library, read = in_library, reader(kind)
                    summary, inner = read(self, thing, path)
                    table[path] = summary
                    # Whether two equal tuples are one object is an accident.
                    if kind is not tuple:
                        seen[id(thing)] = summary if not inner or kind is type else f"same as {path}"
                    own_rank, is_module = (*rank, number), read is Walk.read_module
                    if split and kind is not _Globals:
                        split.opened[is_inner].append(Opened(thing, path, summary, in_library, own_rank))
                    if inner and not (is_module and split and not split.enters_modules):
                        # A function's variables belong to its module, or to the cells of its closure.
                        owner = None if kind is types.FunctionType else thing
                        waiting.append(
                            (path, owner, inner, self._in_library, own_rank, is_inner or is_module)
                        )
            if len(admitted := [step for step in order if prefix + step in table]) > 1:
                table[prefix + ORDER] = "".join(admitted)
        self.table = outer_table
        return self

    def twin(self) -> "Walk":
        """Returns a walk that reads objects as this one does, and has seen none."""
        return Walk(self._methods, self._names, opens_libraries=self._opens_libraries)

    def reread(self, thing: object, path: str, *, in_library: bool) -> tuple[str, list[Member]]:
        """Returns the description and the members of one object, with a function's globals among those."""
        self._in_library = in_library
        summary, members = reader(cast(Any, type(thing)))(self, thing, path)
        if members and type(last := members[-1][2]) is _Globals:
            members[-1:] = self._library_globals(last, path)[1]
            self.kept.clear()
        return summary, members

    def forget(self) -> None:
        """Drops what `reread` has collected."""
        self.streams, self.codes = {}, []

    def names_among(self, attributes: Iterable[str]) -> list[str]:
        """Returns those of an object's attributes that the walk could look at."""
        names = None if self._opens_libraries else self._names
        return [name for name in attributes if names is None or name in names or name in MODULE_TABLES]

    def _attributes(self, thing: object) -> list[Member]:
        names = None if self._opens_libraries and _is_from_library(cast(Any, type(thing))) else self._names
        return [
            ("." + name, name, one)
            for name, one in list(_paths.attributes(thing).items())
            # Each module has a dozen empty tables of hooks.
            if (type(one) is not collections.OrderedDict or one)
            and (name in names if names is not None else type(name) is str)
            and not name.startswith(_COMPILER_MARKS)
        ]

    def read_object(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        kind = cast(Any, type(thing))
        if self._in_library:
            return kind.__qualname__, []
        members = self._attributes(thing)
        for name in _paths.slots(kind):
            if self._names is None or name in self._names:
                members.append(("." + name, name, _paths.take(thing, ("slot", name))))
        return _class_name(kind), [*members, (".__class__", "__class__", kind)]

    def read_module(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        """Submodules, parameters and buffers get the paths by which the program knows them."""
        kind, own = cast(Any, type(thing)), _paths.attributes(thing)
        members = [] if _MACHINERY.match(kind.__module__) else self._attributes(thing)
        for table in map(own.get, MODULE_TABLES):
            if type(table) in (dict, collections.OrderedDict):
                members += sorted(("." + name, name, one) for name, one in cast(Any, table).items())
        if (
            type(children := cast(Any, own.get("_modules"))) in (dict, collections.OrderedDict)
            and len(children) > 1
        ):
            self.table[path + ORDER] = " ".join(children)
        members = [one for one in members if one[1] not in MODULE_TABLES]
        return _class_name(kind), [*members, (".__class__", "__class__", kind)]

    def read_class(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        members: dict[str, Member] = {}
        for base in () if self._in_library else reversed(thing.__mro__):
            is_framework = _code.is_framework(str(base.__module__))
            takes_all_data = self._names is None and not _is_from_library(base)
            for name, one in list(vars(base).items()):
                is_special = name.startswith("__")
                if name == "forward" or (
                    not is_framework
                    and (
                        type(one) is types.FunctionType and name not in _NOT_RUN
                        if is_special
                        else name in self._methods or (takes_all_data and type(one) in _SCALARS)
                    )
                ):
                    # An override may call the method that it hides.
                    step = f".{base.__name__}.{name}" if base is not thing else "." + name
                    members[step] = (step, name, one)
        return _class_name(thing), list(members.values())

    def _function(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        code, variables = thing.__code__, thing.__globals__
        module = str(variables.get("__name__"))
        if _MACHINERY.match(module) and not _code.is_own(code):
            inner = vars(thing).get("__wrapped__")
            return code.co_name, [] if inner is None else [(".__wrapped__", (id(thing), ""), inner)]
        self.codes.append(code)
        members: list[Member] = []
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            members.append((" > " + name, (id(cell), name), _paths.take(thing, ("cell", name))))
        for name in ("__defaults__", "__kwdefaults__"):
            if (defaults := getattr(thing, name)) is not None:
                members.append(("." + name, (id(thing), name), defaults))
        members += [(step, (id(thing), name), one) for step, name, one in self._attributes(thing)]
        if _code.is_own(code):
            self._in_library = False
            members += self._variables(" > ", variables, _paths.variables_in(code)[0], code)
        elif not _code.is_framework(module) and not module.startswith(self._skipped or ()):
            members.append((" >", (id(thing), ""), _Globals(thing)))
        return _code.identity(code), members

    def _library_globals(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        self._in_library, code = True, thing.function.__code__
        self.kept.append(thing)
        return "", self._variables(" ", thing.function.__globals__, _code.all_names(code), code)

    @functools.cached_property
    def kept(self) -> list[object]:
        """Objects that the walk has made. Their ids must not be reused while it lasts."""
        return []

    def _variables(
        self, prefix: str, variables: Mapping[str, Any], names: Iterable[str], code: types.CodeType
    ) -> list[Member]:
        """Of a Python module that the code refers to, it takes the attributes that the code names."""
        members: list[Member] = []
        for name in names:
            one = variables.get(name, _paths.MISSING)
            if one is _paths.MISSING or name.startswith("__"):
                continue
            if not issubclass(type(one), types.ModuleType):
                members.append((prefix + name, (id(variables), name), one))
                continue
            inner = _paths.attributes(one)
            if "." not in prefix:  # a submodule may be there only after a stage has imported it
                members.append((prefix + name, (id(variables), name), one))
            if prefix.count(".") < 3 and not _code.is_framework(str(inner.get("__name__"))):
                members += self._variables(f"{prefix}{name}.", inner, _code.names_and_words(code), code)
        return members

    def _mapping(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        is_ordered = issubclass(type(thing), collections.OrderedDict)
        items = list((collections.OrderedDict if is_ordered else dict).items(thing))
        members: list[Member]
        if "_hooks" in path[-32:]:  # their keys count all the hooks that the process has made
            members = [(f"[item {place}]", key, one) for place, (key, one) in enumerate(items)]
        else:
            members = [(_key_step(place, key), _flat(key), one) for place, (key, one) in enumerate(items)]
        if type(thing) is collections.defaultdict:
            members.append((".default_factory", "default_factory", thing.default_factory))
        summary, members = self._with_attributes(thing, path, "dict", members)
        if self._skipped is not None and not is_ordered:
            return summary, sorted(members, key=operator.itemgetter(0))
        return summary, _InOrder(members)

    def _sequence(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        base: Any = next(one for one in (list, tuple, collections.deque) if issubclass(type(thing), one))
        items = list(base.__iter__(thing))
        summary = f"{'tuple' if base is tuple else 'list'} of {len(items)}"
        if type(thing) in (list, tuple) and len(items) > 1 and is_list_of_names(items):
            if self._skipped is None:
                self.table[path + ORDER] = repr(items)
            return f"{summary} {sorted(items)!r}", []
        if len(items) > 64 and _SCALARS.issuperset(map(type, items)):
            return f"{summary} {items!r}", []
        members: list[Member] = [(f"[{index}]", index, one) for index, one in enumerate(items)]
        return self._with_attributes(thing, path, summary, members)

    def _with_attributes(
        self, thing: Any, path: str, summary: str, members: list[Member]
    ) -> tuple[str, list[Member]]:
        if type(thing).__module__ in ("builtins", "collections"):
            return summary, members
        name, more = self.read_object(thing, path)
        return f"{summary} {name}", members + more

    def read_tensor(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        with torch._C.DisableTorchFunctionSubclass():
            try:
                summary = f"tensor {thing.dtype} {tuple(thing.shape)}"
                if thing.is_cpu and thing.nbytes <= _MOST_BYTES:
                    summary += f" {thing.tolist()}"
            except (RuntimeError, TypeError):  # sparse, nested and wrapper tensors
                summary = "tensor"
        return summary, self._attributes(thing) if thing.__dict__ else []

    def _triton(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        """Which configuration a tuner chose depends on timing. Whether it has chosen yet does not."""
        self._in_library, own = False, _paths.attributes(thing)
        members: list[Member] = [("." + name, name, own[name]) for name in _TRITON_MEMBERS if name in own]
        if "configs" in own and type(cache := own.get("cache")) is dict:
            members.append((".cache", "choices", f"{len(cache)} choices"))
        return type(thing).__qualname__, members

    def _local(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        """This thread's part of a `threading.local`, or the value of a context variable."""
        if self._in_library:
            return "local", []
        if type(thing) is contextvars.ContextVar:
            return "local", [(".get()", "get", thing.get(None))]
        own = threading.local.__getattribute__(thing, "__dict__")
        return "local", [("." + name, name, one) for name, one in list(own.items())]

    def _builtin(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        owner = getattr(thing, "__self__", None)
        is_containers_method = type(owner) in _paths.CONTAINERS
        return thing.__qualname__, [(".__self__", "__self__", owner)] if is_containers_method else []

    def _stream(self, thing: Any, path: str) -> tuple[str, list[Member]]:
        self.streams[path] = thing
        return "stream", []


class _Globals:
    """Stands for the globals that a function of an installed package reads."""

    def __init__(self, function: Any) -> None:
        self.function = function


Reader = Callable[[Walk, Any, str], tuple[str, list[Member]]]


@functools.cache
def _class_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.cache
def _is_from(kind: Any, packages: tuple[str, ...]) -> bool:
    """Returns whether the class or one of its bases is from these packages. A part of a model never is."""
    is_there = any(str(base.__module__).startswith(packages) for base in kind.__mro__)
    return is_there and not issubclass(kind, (torch.nn.Module, torch.Tensor, enum.Enum))


@functools.cache
def _is_from_library(kind: Any) -> bool:
    """Whether an installed package could read any attribute of such an object. PyTorch's classes do not."""
    modules = (str(base.__module__) for base in kind.__mro__)
    paths = (_sources.loaded_file(module) for module in modules if not _code.is_framework(module))
    return any(path is not None and _sources.is_installed(path) for path in paths)


def _leaf(summarise: Callable[[Any], object]) -> Reader:
    return lambda _walk, thing, _path: (str(summarise(thing)), [])


def _wrapper(*names: str) -> Reader:
    return lambda _walk, thing, _path: (
        "wrapper",
        [("." + name, name, getattr(thing, name)) for name in names],
    )


def _array(thing: Any) -> object:
    is_small = thing.nbytes <= _MOST_BYTES and not thing.dtype.hasobject
    return "array", thing.dtype, thing.shape, is_small and thing.tobytes()


@functools.cache
def reader(kind: Any) -> Reader:
    """How objects of this type are compared. The first row that fits decides."""
    module, numpy = str(kind.__module__), sys.modules.get("numpy")
    is_triton = module.startswith(("triton.runtime.jit", "triton.runtime.autotuner"))
    rows: list[tuple[Any, Reader]] = [
        (torch.Tensor, Walk.read_tensor),
        (torch.nn.Module, Walk.read_module),
        (type, Walk.read_class),
        (types.FunctionType, Walk._function),
        (_Globals, Walk._library_globals),
        (types.MethodType, _wrapper("__self__", "__func__")),
        (functools.partial, _wrapper("func", "args", "keywords")),
        ((staticmethod, classmethod, type(_class_name)), _wrapper("__wrapped__")),
        (property, _wrapper("fget")),
        (functools.cached_property, _wrapper("func")),
        (weakref.ref, lambda _walk, thing, _path: ("wrapper", [("()", "", weakref.ref.__call__(thing))])),
        (types.ModuleType, _leaf(lambda thing: _paths.attributes(thing).get("__name__"))),
        (_NAMED, Walk._builtin),
        (
            types.MappingProxyType,
            lambda _walk, thing, _path: ("view", [("()", "", gc.get_referents(thing)[0])]),
        ),
        (() if _MACHINERY.match(module) and kind is not threading.local else threading.local, Walk._local),
        (contextvars.ContextVar, Walk._local),
        (enum.Enum, _leaf(lambda thing: (kind.__qualname__, _flat(thing), _flat(thing._value_)))),
        ((set, frozenset), _leaf(lambda thing: _flat(set(thing)))),
        (dict, Walk._mapping),
        ((list, tuple, collections.deque), Walk._sequence),
        *((base, _leaf(base.__repr__)) for base in (int, float, str, bytes)),
        (_BY_REPR, _leaf(repr)),
        ((numpy.ndarray, numpy.generic) if numpy else (), _leaf(_array)),
        (torch.device, _leaf(lambda thing: thing.type)),
        (torch.cuda.Stream, Walk._stream),
        # PyTorch creates the driver's event at its first use, which a skipped stage would not make.
        (torch.cuda.Event, _leaf(lambda thing: ("event", bool(thing.cuda_event)))),
        (torch._C._CUDAGraph, _leaf(lambda _: "graph")),
        ((torch._ops.OpOverload, torch._ops.OpOverloadPacket), _leaf(str)),
        (object if module in ("decimal", "fractions", "array") else (), _leaf(repr)),
        (object if is_triton else (), Walk._triton),
        (object if module.startswith("medusa_cuda") else (), _leaf(lambda _: "graph")),
        (object if _MACHINERY.match(module) else (), _leaf(lambda _: kind.__qualname__)),
    ]
    return next((read for kinds, read in rows if issubclass(kind, kinds)), Walk.read_object)
