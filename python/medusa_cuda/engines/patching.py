"""Puts a function around one of an engine's, on a class or on one object."""

import contextlib
import functools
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
