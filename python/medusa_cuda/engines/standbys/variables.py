"""Finds out which environment variables a standby's imports may have read."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from medusa_cuda.engines import patching


class Reads:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._listing_files: set[str] = set()  # the source files that have copied or listed all variables

    def _note_name(self, original: Callable[..., Any], environment: object, name: str) -> Any:
        self._names.add(os.fsdecode(name))
        return original(environment, name)

    def _note_listing(self, original: Callable[..., Any], environment: object) -> Any:
        """Notes each caller, out to the module that is being imported."""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            self._listing_files.add(frame.f_code.co_filename)
            frame = None if frame.f_code.co_name == "<module>" else frame.f_back
        return original(environment)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            patching.wrapped(type(os.environ), "__getitem__", self._note_name),
            patching.wrapped(type(os.environ), "__iter__", self._note_listing),
        ):
            yield

    def may_include(self, name: str) -> bool:
        """Common packages, such as tqdm, list all variables to find those with their own prefix. So a listing
        counts only if the source that made it mentions the start of this name, up to the first underscore."""
        prefix = os.fsencode("".join(name.partition("_")[:2]))
        sources = filter(os.path.isfile, self._listing_files)
        return name in self._names or any(prefix in Path(one).read_bytes() for one in sources)
