"""Keeps a good capture's log free of tracebacks.

`medusa capture` stops the engine with SIGTERM in the middle of its start, and engines report that as a crash.
So the command first creates a file, and from then on the engine's processes print nothing.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from medusa_cuda import api
from medusa_cuda.engines import patching


def mute_when_stopped() -> None:
    if api.get_mode() not in (api.Mode.RECORD, api.Mode.CHECK):
        return
    marker = Path(os.environ["MEDUSA_JOURNAL"], "stopping")

    def write(original: Callable[[str], int], text: str) -> int:
        if marker.exists():
            with open(os.devnull, "wb") as nowhere:
                for descriptor in (1, 2):
                    os.dup2(nowhere.fileno(), descriptor)
        return original(text)

    for stream in filter(None, (sys.stdout, sys.stderr)):
        patching.wrap(stream, "write", write)
