"""Puts a function around one of an engine's, on a class or on one object.

A seam is a function or attribute of the engine that a plugin relies on. It is named "module:Class.member".
"""

import contextlib
import functools
import importlib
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
