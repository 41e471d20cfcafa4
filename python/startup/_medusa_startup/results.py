"""Carries the results of slow functions that depend only on installed files.

Each function in `_FUNCTIONS` reads hundreds of megabytes or thousands of files, in every process of every
start, and always finds the same. A recording start saves what the function returns. The key is made of the
arguments, and of the name, size and time of modification of each input file, which is how Python itself tells
that a .pyc file is current. So a later start with other files finds no entry, and calls the function.

Another release of a package may read more than the table says. So a recording start watches each call, and
saves nothing if the call opens a file that is not among its inputs, or reads an environment variable.
"""

import marshal
import os
import sys

from _medusa_startup import loading
from _medusa_startup.pack import Pack, digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import ModuleType
    from typing import Any

    # The inputs of a call: the files and folders that it may read, and whatever else its result depends on.
    Inputs = tuple[list[str], object]


def _distributions(module: "ModuleType") -> "Inputs":
    """Each distribution's metadata, and what is installed beside it."""
    paths = [os.fspath(one._path) for one in module.distributions()]
    folders = dict.fromkeys(map(os.path.dirname, paths))
    return paths, [(one, sorted({*os.listdir(one or os.curdir)} - {"__pycache__"})) for one in folders]


def _scanned_folder(_module: "ModuleType", module_path: str, prefix: object = None) -> "Inputs":
    return [os.path.dirname(module_path) if os.path.isfile(module_path) else os.fspath(module_path)], None


def _whole_package(module: "ModuleType") -> "Inputs":
    return list(sys.modules[module.__name__.partition(".")[0]].__path__), None


# For each module, its slow function, and a function that takes the module and the call's arguments.
_FUNCTIONS: "dict[str, tuple[str, Callable[..., Inputs]]]" = {
    "importlib.metadata": ("packages_distributions", _distributions),
    "transformers.utils.import_utils": ("define_import_structure", _scanned_folder),
    "triton.runtime.cache": ("triton_key", _whole_package),
}


def _stamps(path: str) -> "Iterator[tuple[str, int, int]]":
    """Each file at or under the path, with its size and time. Python may add bytecode at any moment."""
    status = os.stat(path)
    if status.st_mode & 0o170000 != 0o040000:  # not a folder
        yield path, status.st_size, status.st_mtime_ns
        return
    yield path, 0, 0
    for name in os.listdir(path):
        if name != "__pycache__":
            yield from _stamps(f"{path}/{name}")


def _watched(call: "Callable[[], object]", paths: list[str]) -> tuple[object, bool]:
    """Returns the call's result, and whether it has read nothing but the files at or under those paths."""
    import builtins
    import io
    import sysconfig

    sysconfig.get_config_vars()  # its first call reads variables
    environment: Any = type(os.environ)
    allowed = tuple(os.path.join(os.path.abspath(one), "") for one in paths)
    usual = builtins.open, io.open, environment.__getitem__
    is_contained = True

    def open_file(file: "Any", *arguments: "Any", **named: "Any") -> "Any":
        nonlocal is_contained
        opened = usual[0](file, *arguments, **named)
        is_contained &= not isinstance(file, int) and f"{os.path.abspath(file)}/".startswith(allowed)
        return opened

    def get_variable(variables: object, name: str) -> object:
        nonlocal is_contained
        is_contained = False
        return usual[2](variables, name)

    builtins.open, io.open, environment.__getitem__ = open_file, open_file, get_variable
    try:
        return call(), is_contained
    finally:
        builtins.open, io.open, environment.__getitem__ = usual


def _carry(module: "ModuleType", pack: Pack, is_recording: bool) -> None:
    import functools

    name, inputs_of = _FUNCTIONS[module.__name__]
    original = vars(module).get(name)
    if original is None:
        return
    package = module.__name__.partition(".")[0] + "."

    def record(key: bytes, call: "Callable[[], object]", paths: list[str]) -> object:
        earlier = {*sys.modules}
        result, is_contained = _watched(call, paths)
        imported = [one for one in [*sys.modules] if one.startswith(package) and one not in earlier]
        if is_contained and pack.find(key) is None:
            try:
                pack.add(key, marshal.dumps((imported, result)))  # type: ignore[arg-type]
            except ValueError:  # the result holds objects of the package's own classes
                return result
        return result

    @functools.wraps(original)
    def carried(*arguments: object, **named: object) -> object:
        try:
            paths, rest = inputs_of(module, *arguments, **named)
            stamps = sorted(one for path in (vars(module)["__file__"], *paths) for one in _stamps(path))
            key = digest(ascii((sys.version, name, arguments, named, rest, stamps)).encode())
            if not is_recording and (saved := pack.find(key)) is not None:
                imported, result = marshal.loads(saved)
                for one in imported:  # as the call would have
                    __import__(one)
                return result
        except Exception:  # other parameters, a package in a zip file, or a file that cannot be examined
            key = b""
        if key and is_recording:
            return record(key, lambda: original(*arguments, **named), paths)
        return original(*arguments, **named)

    is_cached = hasattr(original, "cache_parameters")
    setattr(
        module, name, functools.lru_cache(**original.cache_parameters())(carried) if is_cached else carried
    )


def install(path: str, is_recording: bool) -> None:
    if is_recording or os.path.exists(path):
        pack = Pack(path)
        for name in _FUNCTIONS:
            loading.after(name, lambda module: _carry(module, pack, is_recording))
