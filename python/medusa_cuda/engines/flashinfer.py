"""Lets a start use the libraries that FlashInfer compiled at capture.

FlashInfer's own cache cannot be carried to a new pod, because ninja judges it by paths and by files' times.
It would compile again for minutes, and the new library would not be the one that the graphs' kernels came
from. So capture keeps a copy of each library in a cache that the archive carries. A start loads that copy
if the compiler's commands, and the contents of every file that the compiler read, are still the same.
"""

import contextlib
import hashlib
import json
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from medusa_cuda import api
from medusa_cuda.engines import carried, patching

_SEAM = "flashinfer.jit.core:JitSpec.build_and_load"
_COPIES = "flashinfer-libraries"
_INPUTS = "inputs.json"
_WORKSPACE = "$WORKSPACE"  # stands for FlashInfer's cache folder, which moves with HOME


def _digest(files: Iterable[str | Path]) -> str:
    return hashlib.sha256(
        b"".join(hashlib.sha256(Path(one).read_bytes()).digest() for one in files)
    ).hexdigest()


class _Copy:
    """The copy of one library. `spec` is FlashInfer's description of how that library is built."""

    def __init__(self, cache: str, spec: Any) -> None:
        self._cache, self._spec = cache, spec
        self._workspace = os.path.realpath(patching.find("flashinfer.jit.env:FLASHINFER_WORKSPACE_DIR"))
        commands = json.dumps([spec.get_compile_commands(), spec.extra_ldflags, spec.needs_device_linking])
        key = hashlib.sha256(commands.replace(self._workspace, _WORKSPACE).encode()).hexdigest()[:32]
        self._folder = Path(_COPIES, key)
        self.library = Path(cache, self._folder, spec.jit_library_path.name)

    def is_current(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            saved = json.loads(self.library.with_name(_INPUTS).read_text())
            files = (one.replace(_WORKSPACE, self._workspace) for one in saved["files"])
            return bool(_digest([self.library, *files]) == saved["digest"])
        return False

    def save(self) -> None:
        """Call it once FlashInfer has built the library."""
        folder, built = self._spec.build_dir, self._spec.jit_library_path
        listed = subprocess.check_output(["ninja", "-t", "deps"], cwd=folder, text=True).splitlines()
        headers = {Path(folder, line.strip()) for line in listed if line.startswith(" ")}
        if not headers:
            raise ValueError("ninja does not list the files that the compiler read")
        files = sorted(map(os.path.realpath, {*headers, *self._spec.sources}))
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
            copy = _Copy(cache, spec)
            if copy.is_current():
                return spec.load(copy.library)
        library = original(spec)
        if copy is not None and api.get_mode() == api.Mode.RECORD:
            with _reporting_failure(spec):
                copy.save()
        return library

    return patching.wrap_once_imported(_SEAM, build_and_load)
