"""Which Python code a stage runs, and which names and environment variables that code reads."""

import collections
import contextlib
import cProfile
import dis
import functools
import hashlib
import os
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from medusa_cuda.torch import _sources

_FRAMEWORK = frozenset(("torch", "triton", "numpy", "sympy", "medusa_cuda", *sys.stdlib_module_names))
_COMPUTING = ("LOAD_", "STORE_", "BINARY_", "INPLACE_", "CALL")


@functools.cache
def is_framework(module: str) -> bool:
    """Whether the module is part of Python, PyTorch or its compilers, whose globals are not compared."""
    if module.partition(".")[0] not in _FRAMEWORK:
        return False
    path = _sources.loaded_file(module)  # the program may have a module with a name like `profile`
    return path is None or module.startswith("torch.") or _sources.is_installed(path)


def is_own(code: types.CodeType) -> bool:
    return not _sources.is_installed(code.co_filename)


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner(constant)


@functools.cache
def all_names(code: types.CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for one in with_inner(code) for name in one.co_names))


@functools.cache
def names_read(code: types.CodeType) -> frozenset[str]:
    """The attributes and globals that it loads, and its strings, which it may give to `getattr`."""
    return frozenset(
        step.argval
        for one in with_inner(code)
        for step in dis.get_instructions(one)
        if step.opname.startswith("LOAD_")
        and not step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE"))
        and type(step.argval) is str
        and step.argval.isidentifier()
    )


@functools.cache
def names_and_words(code: types.CodeType) -> tuple[str, ...]:
    """Returns every name by which `code` could read an attribute of a module."""
    return tuple(sorted({*all_names(code), *names_read(code)}))


def _only_updates(following: list[dis.Instruction]) -> bool:
    """Whether these instructions, which follow a load, only count in what was loaded or store into it."""
    if len(following) < 2:
        return False
    first, second = following[:2]
    # As in `count += 1` and `counts["key"] += 1`.
    adding = following[1:] if first.opname == "BINARY_SUBSCR" or first.argrepr == "[]" else following
    if len(adding) > 1 and (adding[1].argrepr == "+=" or adding[1].opname == "INPLACE_ADD"):
        return adding[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return first.argval in ("append", "add")
    return second.opname == "STORE_SUBSCR" and first.opname.count("LOAD_") == 1


@functools.cache
def names_used(code: types.CodeType) -> frozenset[str]:
    """The attributes, keys and variables that it reads for more than updating them."""
    found = set()
    for one in with_inner(code):
        steps = [step for step in dis.get_instructions(one) if step.opname.startswith(_COMPUTING)]
        for place, step in enumerate(steps):
            is_load = step.opname.startswith("LOAD_") and type(step.argval) is str
            if is_load and not _only_updates(steps[place + 1 : place + 4]):
                found.add(step.argval)
    return frozenset(found)


def _constant_text(constant: object) -> str:
    if isinstance(constant, frozenset):
        return ascii(sorted(map(ascii, constant)))
    return "" if isinstance(constant, types.CodeType) else ascii(constant)


@functools.cache
def identity(code: types.CodeType) -> str:
    """Tells apart two functions of one name, and covers code that was generated and has no file."""
    parts = [
        (one.co_code, one.co_names, list(map(_constant_text, one.co_consts))) for one in with_inner(code)
    ]
    return f"{code.co_name} {hashlib.sha256(ascii(parts).encode()).hexdigest()}"


class Trace:
    """Collects the code that runs, and the environment variables that it asks for by name."""

    def __init__(self) -> None:
        self._codes: dict[int, types.CodeType] = {}  # by id, since equal code can be in two files
        self.variables: dict[str, str | None] = {}
        self.is_complete = True  # it is not if the program has a profiler of its own

    @property
    def codes(self) -> Collection[types.CodeType]:
        return self._codes.values()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        # A hook that is written in Python would be traced by torch.compile. This profiler is written in C.
        profile = cProfile.Profile(subcalls=False, builtins=False)
        with self._watching_environment():
            try:
                is_on = sys.getprofile() is None
                if is_on:
                    profile.enable()
            except ValueError:
                is_on = False
            self.is_complete &= is_on
            try:
                yield
            finally:
                if is_on:
                    profile.disable()
                    ran = (one.code for one in profile.getstats())
                    self._codes.update((id(code), code) for code in ran if not isinstance(code, str))

    @contextlib.contextmanager
    def _watching_environment(self) -> Iterator[None]:
        """It replaces the table inside `os.environ`, so that every reference to that object is covered."""
        environment: Any = os.environ
        original: dict[bytes, bytes] = environment._data
        variables = self.variables
        listed: collections.deque[bytes] = collections.deque()

        class Watched(dict[bytes, bytes]):
            def __iter__(self) -> Iterator[bytes]:
                listed.clear()
                listed.extend(original)
                return iter(original)

            def __getitem__(self, key: bytes) -> bytes:
                if listed and listed[0] == key:  # a copy of the whole environment, as for a subprocess
                    listed.popleft()
                else:
                    found = original.get(key)
                    variables.setdefault(os.fsdecode(key), None if found is None else os.fsdecode(found))
                return original[key]

            def __setitem__(self, key: bytes, value: bytes) -> None:
                written.add(os.fsdecode(key))
                original[key] = value
                super().__setitem__(key, value)

            def __delitem__(self, key: bytes) -> None:
                written.add(os.fsdecode(key))
                del original[key]
                super().__delitem__(key)

        environment._data = Watched(original)
        try:
            yield
        finally:
            environment._data = original


# The environment variables that stages have set. They differ once those stages are skipped.
written: set[str] = set()
