"""Notices the folders in which files are opened, by any process on this machine and from any language.

Python's own hooks would miss a library that is loaded from C++, and whatever a compiler's subprocess reads.
So this uses Linux's inotify.
"""

import contextlib
import ctypes
import os
import select
import struct
import threading
from collections.abc import Iterable

_IN_OPEN = 0x20
_IN_Q_OVERFLOW = 0x4000
_IN_ISDIR = 0x40000000
_EVENT = struct.Struct("iIII")  # the watch, the kind of event, a cookie, and the length of the name after it
_POLL_MILLISECONDS = 500


class OpenedFolders:
    """Watches `folders` until it is closed. A folder that cannot be watched counts as opened."""

    def __init__(self, folders: Iterable[str]) -> None:
        libc = ctypes.CDLL(None)
        self._queue: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._lock = threading.Lock()
        self._opened: set[str] = set()
        self._unopened: dict[int, list[str]] = {}  # by watch; several paths can lead to one folder
        for folder in folders:
            watch = libc.inotify_add_watch(self._queue, os.fsencode(folder), _IN_OPEN)
            if watch < 0:
                self._opened.add(folder)
            else:
                self._unopened.setdefault(watch, []).append(folder)
        if self._queue >= 0:
            threading.Thread(target=self._follow, name="medusa-caches", daemon=True).start()

    def _follow(self) -> None:
        """The kernel's queue holds fewer events than an engine's start can cause."""
        waiting = select.poll()
        waiting.register(self._queue, select.POLLIN)
        while self._queue >= 0:
            waiting.poll(_POLL_MILLISECONDS)
            with self._lock:
                self._read_events()

    def _read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._queue >= 0:
                events, offset = os.read(self._queue, 1 << 16), 0
                while offset < len(events):
                    watch, kind, _, length = _EVENT.unpack_from(events, offset)
                    offset += _EVENT.size + length
                    if kind & _IN_Q_OVERFLOW:  # events were lost, so any folder may have been used
                        while self._unopened:
                            self._opened.update(self._unopened.popitem()[1])
                    elif kind & _IN_OPEN and not kind & _IN_ISDIR:
                        self._opened.update(self._unopened.pop(watch, ()))

    def so_far(self) -> set[str]:
        with self._lock:
            self._read_events()
            return set(self._opened)

    def close(self) -> None:
        with self._lock:
            if self._queue >= 0:
                os.close(self._queue)
                self._queue = -1
