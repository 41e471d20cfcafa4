"""The identity of Python source, by contents and never by path."""

import functools
import hashlib
import importlib.machinery
import os
import sys
import sysconfig

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_examined: set[str] = set()


@functools.cache
def is_installed(path: str) -> bool:
    """Whether the file came with Python or with a package, as opposed to being the program's own."""
    return (
        path.startswith(("<frozen", sysconfig.get_path("stdlib") + os.sep))
        or any(folder in path.split(os.sep) for folder in _PACKAGE_FOLDERS)
        or path.startswith(os.path.dirname(os.path.dirname(__file__)) + os.sep)
    )


@functools.cache
def file_digest(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError:
        return None
    # Installers write the interpreter's path into a script's first line.
    return hashlib.sha256(source.partition(b"\n")[2] if source.startswith(b"#!") else source).hexdigest()[:32]


def _loaded_file(name: str) -> str | None:
    # Not getattr: a lazy module would import itself.
    try:
        path = object.__getattribute__(sys.modules[name], "__dict__").get("__file__")
    except (AttributeError, KeyError):
        return None
    return path if isinstance(path, str) else None


def _importable_file(name: str) -> str | None:
    """The file that importing `name` would load. It imports nothing."""
    parent, _, last = name.rpartition(".")
    folders: list[str] | None = None
    if parent in sys.modules:
        folders = list(getattr(sys.modules[parent], "__path__", []))
    elif parent:
        for part in parent.split("."):
            package = importlib.machinery.PathFinder.find_spec(part, folders)
            folders = list(package.submodule_search_locations or []) if package else []
    found = importlib.machinery.PathFinder.find_spec(last, folders)
    return found.origin if found else None


def module_digest(name: str) -> str | None:
    """Of a module's file, whether or not it has been imported."""
    path = _loaded_file(name) or _importable_file(name)
    return file_digest(path) if path else None


def script_digest() -> str | None:
    if sys.argv[:1] == ["-c"]:
        return hashlib.sha256(os.fsencode(sys.orig_argv[-len(sys.argv)])).hexdigest()[:32]
    path = _loaded_file("__main__")
    return file_digest(path) if path else None


def own_modules() -> dict[str, str]:
    """The digests of the program's own modules that are loaded, and that a later start can find by name."""
    found = {}
    for name in sorted(sys.modules.keys() - _examined):
        path = _loaded_file(name)
        if (
            path
            and not is_installed(path)
            and _importable_file(name) == path
            and (digest := file_digest(path))
        ):
            found[name] = digest
        else:
            _examined.add(name)
    return found
