"""Puts a function around one of an engine's, on a class or on one object.

A seam is a function or attribute of the engine that a plugin relies on. It is named "module:Class.member".
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

Around = Callable[..., Any]  # takes the original, and then its arguments


def wrap(owner: object, name: str, around: Around) -> Callable[[], None]:
    """Returns what undoes it."""
    original = getattr(owner, name)
    was_own = name in vars(owner)

    @functools.wraps(original, updated=())
    def wrapper(*arguments: Any, **named: Any) -> Any:
        return around(original, *arguments, **named)

    setattr(owner, name, wrapper)
    return lambda: setattr(owner, name, original) if was_own else delattr(owner, name)


@contextlib.contextmanager
def wrapped(owner: object, name: str, around: Around) -> Iterator[None]:
    undo = wrap(owner, name, around)
    try:
        yield
    finally:
        undo()


def _owner_of(seam: str) -> tuple[Any, str]:
    module, _, members = seam.partition(":")
    *outer, name = members.split(".")
    return functools.reduce(getattr, outer, importlib.import_module(module)), name


def find(seam: str) -> Any:
    return getattr(*_owner_of(seam))


def wrapped_seam(seam: str, around: Around) -> contextlib.AbstractContextManager[None]:
    return wrapped(*_owner_of(seam), around)


def wrap_seam(seam: str, around: Around) -> Callable[[], None]:
    """Returns the function that undoes it."""
    return wrap(*_owner_of(seam), around)


class _ImportWatcher:
    """A finder for `sys.meta_path` that calls `then` once `module` is imported. The others find it."""

    def __init__(self, module: str, then: Callable[[], None]) -> None:
        self._module, self._then = module, then
        self._is_finding = False

    def find_spec(self, name: str, *_: object) -> Any:
        if name != self._module or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Callable[[Any], None], module: Any) -> None:
        original(module)
        if module.__name__ == self._module and self in sys.meta_path:
            self._then()


def wrap_once_imported(seam: str, around: Around) -> Callable[[], None]:
    """Like `wrap_seam`, for a package that the engine may import later, or never. A missing seam is left."""
    module, undo = seam.partition(":")[0], contextlib.ExitStack()

    def wrap_if_present() -> None:
        with contextlib.suppress(AttributeError):
            undo.callback(wrap_seam(seam, around))

    if module in sys.modules:
        wrap_if_present()
    else:
        watcher = _ImportWatcher(module, wrap_if_present)
        sys.meta_path.insert(0, watcher)
        undo.callback(sys.meta_path.remove, watcher)
    return undo.close
