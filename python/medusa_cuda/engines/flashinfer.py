"""Lets a start use the libraries that FlashInfer compiled at capture.

FlashInfer's own cache cannot be carried to a new pod, because ninja judges it by paths and by files' times.
It would compile again for minutes, and the new library would not be the one that the graphs' kernels came
from. So capture keeps a copy of each library in a cache that the archive carries. A start loads that copy
if the compiler, its commands and variables, and the contents of every file that it read, are still the same.
"""

import contextlib
import functools
import hashlib
import json
import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from medusa_cuda import api
from medusa_cuda.engines import carried, identity, patching

_SEAM = "flashinfer.jit.core:JitSpec.build_and_load"
_COPIES = "flashinfer-libraries"
_INPUTS = "inputs.json"
_WORKSPACE = "$WORKSPACE"  # stands for FlashInfer's cache folder, which moves with HOME
# These change a build, or forbid it, without showing in FlashInfer's list of commands.
_VARIABLES = (
    *("NVCC_*", "PTXAS_FLAGS", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"),
    *("FLASHINFER_EXTRA_*", "FLASHINFER_DISABLE_JIT"),
)
# Their headers count as system headers, which ninja does not list for a C++ source.
_PACKAGES = ("flashinfer-python", "apache-tvm-ffi")


def _digest(files: Iterable[str | Path]) -> str:
    return hashlib.sha256(
        b"".join(hashlib.sha256(Path(one).read_bytes()).digest() for one in files)
    ).hexdigest()


def _read_inputs(path: Path) -> tuple[list[str], str]:
    """Returns the files that a copy was built from, and the digest of the copy and those files."""
    with contextlib.suppress(ValueError):
        match json.loads(path.read_bytes()):
            case {"files": [*files], "digest": str(digest)} if all(isinstance(one, str) for one in files):
                return files, digest
    raise ValueError(f"{path} is damaged")


@functools.cache
def _version_of(compiler: str) -> str:
    return subprocess.check_output([*shlex.split(compiler), "--version"], text=True)


@functools.cache
def _package_versions() -> dict[str, str | None]:
    return identity.versions(_PACKAGES)


def _recipe(spec: Any) -> str:
    """Returns all that decides a build, besides the contents of its files."""
    commands = spec.get_compile_commands()
    compilers = [_version_of(one["command"].partition(" -c ")[0]) for one in commands]
    linking = [spec.extra_ldflags, spec.needs_device_linking]
    return json.dumps([commands, compilers, linking, identity.variables(_VARIABLES), _package_versions()])


@functools.cache
def _copies_in_use(kind: Any) -> dict[str, Path]:
    """Returns a table from libraries' names to their loaded copies. Specs of this class give those paths.

    FlashInfer opens some libraries again by their path, to give them the callback that loads cubins. That
    must reach the loaded copy for as long as the process runs, so this patch is never undone.
    """
    copies: dict[str, Path] = {}
    usual = kind.jit_library_path.fget
    kind.jit_library_path = property(lambda spec: copies.get(spec.name) or usual(spec))
    return copies


class _Copy:
    """The copy of one library. `spec` is FlashInfer's description of how that library is built."""

    def __init__(self, cache: str, spec: Any) -> None:
        self._cache, self._spec = cache, spec
        self._workspace = os.path.realpath(patching.find("flashinfer.jit.env:FLASHINFER_WORKSPACE_DIR"))
        key = hashlib.sha256(_recipe(spec).replace(self._workspace, _WORKSPACE).encode()).hexdigest()[:32]
        self._folder = Path(_COPIES, key)
        self.library = Path(cache, self._folder, spec.jit_library_path.name)

    def is_current(self) -> bool:
        """Returns false if the copy or one of its inputs is missing or has changed."""
        with contextlib.suppress(OSError):
            files, digest = _read_inputs(self.library.with_name(_INPUTS))
            return (
                _digest([self.library, *(one.replace(_WORKSPACE, self._workspace) for one in files)])
                == digest
            )
        return False

    def save(self) -> None:
        """Call it once FlashInfer has built the library."""
        folder, built = self._spec.build_dir, self._spec.jit_library_path
        listed = subprocess.check_output(["ninja", "-t", "deps"], cwd=folder, text=True).splitlines()
        headers = {Path(folder, line.strip()) for line in listed if line.startswith(" ")}
        if not headers:
            raise ValueError("ninja does not list the files that the compiler read")
        # Links are not resolved, since one such as /usr/local/cuda may lead elsewhere in a later start.
        files = sorted({*map(str, headers), *map(os.path.realpath, self._spec.sources)})
        inputs = {
            "files": [one.replace(self._workspace, _WORKSPACE) for one in files],
            "digest": _digest([built, *files]),
        }
        for name, data in ((built.name, built.read_bytes()), (_INPUTS, json.dumps(inputs).encode())):
            carried.File("", str(self._folder / name), data).write(self._cache)


@contextlib.contextmanager
def _reporting_failure(spec: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # another release of FlashInfer can raise anything
        api.log(f"FlashInfer's {spec.name} is not taken from the archive, so a new pod may miss: {error!r}")


def carry_libraries(cache: str) -> Callable[[], None]:
    """Keeps the copies in the folder `cache`. Returns the function that undoes this."""

    def build_and_load(original: Callable[..., Any], spec: Any) -> Any:
        # Others come compiled in a package, are not built by ninja, or hold code that ninja does not list.
        if not hasattr(spec, "ninja_path") or spec.is_aot or getattr(spec, "embedded_cubin_factory", None):
            return original(spec)
        copy = None
        with _reporting_failure(spec):
            in_use = _copies_in_use(spec.__class__)
            in_use.pop(spec.name, None)
            copy = _Copy(cache, spec)
            if copy.is_current():
                library = spec.load(copy.library)
                in_use[spec.name] = copy.library
                return library
        library = original(spec)
        if copy is not None and api.get_mode() == api.Mode.RECORD:
            with _reporting_failure(spec):
                copy.save()
        return library

    return patching.wrap_once_imported(_SEAM, build_and_load)
