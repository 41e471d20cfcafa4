"""Which installed packages have changed since a capture."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from importlib import metadata

from medusa_cuda._reporting import Change

_FOLDER = re.compile(r"([^-]+)-([^-]+)\.dist-info")


def installed() -> dict[str, str]:
    """Returns each package's version. Only the names of folders are read, so it takes about a millisecond."""
    found: dict[str, str] = {}
    for place in sys.path:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_FOLDER.fullmatch, sorted(os.listdir(place)))):
                found.setdefault(match[1].lower().replace("_", "-"), match[2])
    return found


def changed(at_capture: Mapping[str, str]) -> list[Change]:
    now = installed()
    both = (Change(name, at_capture.get(name), now.get(name)) for name in sorted({*at_capture, *now}))
    return [one for one in both if one.was != one.now]


def has_file_named_in(package: str, text: str) -> bool:
    """Returns whether the text names one of the package's modules, source files or shared objects."""
    words = {word.rstrip(".") for word in re.findall(r"[\w./+-]+", text)}
    words |= {f"{word.replace('.', '/')}{end}" for word in words for end in (".py", "/__init__.py")}
    try:
        files = metadata.distribution(package).read_text("RECORD") or ""
    except metadata.PackageNotFoundError:
        return False
    paths = (line.partition(",")[0] for line in files.splitlines())
    return any(path in words or (".so" in path and os.path.basename(path) in words) for path in paths)
