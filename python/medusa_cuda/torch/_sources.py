"""The identity of Python source, by contents and never by path."""

import functools
import hashlib
import importlib.machinery
import os
import sys
import sysconfig
import types
from collections.abc import Iterable

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
# The script is config, and PyTorch generates modules in folders that a later start lacks.
_NOT_OWN = ("__main__", "__mp_main__", "torch.", "_remote_module_")
_IF_LOADED = "if loaded: "  # for a module that cannot be found by its name
_examined: set[str] = set()


@functools.cache
def is_installed(path: str) -> bool:
    """Whether the file came with Python or with a package, as opposed to being the program's own."""
    return (
        path.startswith(("<frozen", _STANDARD_LIBRARY))
        or any(folder in path.split(os.sep) for folder in (*_PACKAGE_FOLDERS, "_medusa_startup"))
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


def loaded_file(name: str) -> str | None:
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
    path = loaded_file(name) or _importable_file(name)
    return file_digest(path) if path else None


def script_digest() -> str | None:
    if sys.argv[:1] == ["-c"]:
        return hashlib.sha256(os.fsencode(sys.orig_argv[-len(sys.argv)])).hexdigest()[:32]
    path = loaded_file("__main__")
    return file_digest(path) if path else None


def class_digest(kind: type) -> str | None:
    """Of the file with its methods, for a class whose module was run without being imported."""
    functions = (one for one in vars(kind).values() if isinstance(one, types.FunctionType))
    return next(filter(None, (file_digest(one.__code__.co_filename) for one in functions)), None)


def own_modules() -> dict[str, str]:
    """The digests of the program's own modules that are loaded."""
    found = {}
    for name in sorted(sys.modules.keys() - _examined):
        path = loaded_file(name)
        digest = (
            file_digest(path) if path and not is_installed(path) and not name.startswith(_NOT_OWN) else None
        )
        if path and digest and _importable_file(name) == path:
            found[name] = digest
        elif path and digest and path.endswith(".py"):
            found[name] = _IF_LOADED + digest
        else:
            _examined.add(name)
    return found


def has_changed(name: str, digest: str) -> bool:
    """`digest` is from `own_modules`."""
    if digest.startswith(_IF_LOADED) and name not in sys.modules:
        return False
    return module_digest(name) != digest.removeprefix(_IF_LOADED)


def _in_package_folder(path: str) -> str | None:
    """The part of an installed file's path that is the same wherever its package is installed."""
    parts = path.split(os.sep)
    places = [place for place, part in enumerate(parts) if part in _PACKAGE_FOLDERS]
    return "/".join(parts[places[-1] + 1 :]) if places else None


@functools.cache
def is_framework_file(path: str) -> bool:
    """Whether the file is part of Python, Medusa, PyTorch or its compilers."""
    name = _in_package_folder(path)
    if name is None:
        return is_installed(path)
    return name.startswith(("torch/", "triton/", "numpy/", "sympy/", "medusa_cuda/"))


def package_of(path: str) -> str | None:
    """The installed package that has the file. It is "" for the program, and None for generated code."""
    if path.startswith("<"):
        return None
    return (_in_package_folder(path) or "").partition("/")[0]


def installed_digest(name: str) -> str | None:
    """Of the file that `installed_files` gave this name, whether or not it has been imported."""
    loaded = loaded_file(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    paths = [loaded] if loaded and loaded.endswith(name) else (os.path.join(one, name) for one in sys.path)
    return next(filter(None, map(file_digest, paths)), None)


def installed_files(paths: Iterable[str]) -> dict[str, str]:
    """The digests of those files that belong to installed packages. PyTorch's version covers its insides."""
    found = {}
    for path in sorted(paths):
        name = _in_package_folder(path)
        if name and not name.startswith(("torch/_", "torch/fx/", "torch/utils/", "sympy/", "medusa_cuda/")):
            digest = file_digest(path)
            if digest and any(file_digest(os.path.join(one, name)) == digest for one in sys.path):
                found[name] = digest
    return found
