"""Keeps ranks in step whose stages differ by design, as when only a pipeline's last rank has a draft model.

Ranks vote on every stage, so all must begin the same ones. Here a rank begins an empty stage in the place of
each that it lacks.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import medusa_cuda.torch as medusa
from medusa_cuda.engines import answers, patching, stores


class Turns:
    """The stages that all ranks begin, in one order."""

    def __init__(self, gather: answers.Gather) -> None:
        self._gather = gather
        self._begun: collections.Counter[str] = collections.Counter()

    def _begin(self, name: str) -> str:
        """Ranks that reach one name at different times make two stages of it, which need two names."""
        self._begun[name] += 1
        return name if self._begun[name] == 1 else f"{name}#{self._begun[name]}"

    def _wait_for(self, own: str | None) -> None:
        while (chosen := next(filter(None, self._gather(own)), None)) != own:
            medusa.stage(self._begin(str(chosen)), lambda: None)

    def take(self, name: str) -> str:
        """Waits until this is the next stage of the first rank that has one. Returns the name to give it."""
        self._wait_for(name)
        return self._begin(name)

    def finish(self) -> None:
        """Waits until no rank has a stage left."""
        self._wait_for(None)


@contextlib.contextmanager
def kept(gather: answers.Gather) -> Iterator[None]:
    """Every rank puts it around a part of its start whose stages come from `stores.stage`.

    Ranks whose stages differ must not wait for each other inside that part.
    """
    turns = Turns(gather)

    def stage(original: Any, name: str, *arguments: Any, **named: Any) -> Any:
        return original(turns.take(name), *arguments, **named)

    with patching.wrapped(stores, "stage", stage):
        yield
    turns.finish()
