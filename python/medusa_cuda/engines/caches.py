"""Carries compile caches in the archive, for a machine that has none.

    caches = Caches({"vllm": cache_root, **compiler_folders()})    # early: it notes which files are used
    caches.restore()
    ...                                                            # the engine's start, with its stages
    caches.save()

The files are a condition of the last stage, which a later start can read before its first.
"""

import contextlib
import getpass
import io
import json
import os
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from medusa_cuda import api

_TRANSIENT = ("*.lock", "lock", "*.tmp", "*.pyc", "tmp.pid_*/*")
_WEIGHTS = ("*.safetensors", "*.gguf")
_MOST_BYTES = 1 << 30
_KEY = "compile-caches#files"


def compiler_folders() -> dict[str, str]:
    """Where Triton and Inductor keep their caches, unless an engine moves them into its own."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    triton = os.path.join(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "cache")
    return {
        "triton": os.environ.get("TRITON_CACHE_DIR") or triton,
        "inductor": os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        or os.path.join(tempfile.gettempdir(), f"torchinductor_{user}"),
    }


def _hub_folders() -> set[str]:
    """Hugging Face's, with models and access tokens. They may lie inside a cache's folder."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folders = (usual, os.environ.get("HF_HOME"), os.environ.get("HF_HUB_CACHE"))
    return {os.path.realpath(os.path.expanduser(one)) for one in folders if one}


class Caches:
    """`folders` gives each cache a name, which means the same in another start wherever the cache is."""

    def __init__(self, folders: Mapping[str, str]) -> None:
        self._folders = {name: os.path.abspath(folder) for name, folder in folders.items()}
        self._prefixes = tuple(folder + os.sep for folder in self._folders.values())
        self._used: set[str] = set()  # the folders of files that this process has opened
        self._packed: set[Path] = set()
        self._began = time.time() - 1  # files' times come from a coarser clock
        if api.get_mode() == api.Mode.RECORD:
            sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "import"):
            path = arguments[0 if event == "open" else 1]
            path = os.fspath(path) if isinstance(path, os.PathLike) else path
            if isinstance(path, str) and path.startswith(self._prefixes):
                self._used.add(os.path.dirname(path))

    def _new_files(self) -> Iterator[tuple[str, Path]]:
        """Not the whole cache, which may serve many models. Compilers also write from other processes."""
        hub = _hub_folders()
        for name, root in self._folders.items():
            for folder, inner, files in os.walk(root):
                if os.path.realpath(folder) in hub:
                    inner.clear()
                    continue
                for path in (Path(folder, file) for file in sorted(files)):
                    if path in self._packed or any(map(path.match, _TRANSIENT + _WEIGHTS)):
                        continue
                    with contextlib.suppress(OSError):  # another rank has renamed it
                        if path.is_file() and (folder in self._used or path.stat().st_mtime >= self._began):
                            yield f"{name}/{path.relative_to(root)}", path

    def pack(self) -> bytes:
        """The files that this start has used, and that no earlier call has returned."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as tar:
            for name, path in self._new_files():
                with contextlib.suppress(OSError):
                    if packed.tell() + path.stat().st_size > _MOST_BYTES:
                        api.log(f"{path} is not carried in the archive: the caches are over 1 GiB.")
                        continue
                    data = path.read_bytes()
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
                    self._packed.add(path)
        return packed.getvalue()

    def unpack(self, packed: bytes) -> None:
        """It replaces no file, and each appears whole, since ranks and replicas share these folders."""
        with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
            for member in tar:
                name, _, rest = member.name.partition("/")
                file = tar.extractfile(member) if member.isfile() else None
                if (
                    file is None
                    or name not in self._folders
                    or rest.startswith("/")
                    or ".." in Path(rest).parts
                ):
                    raise ValueError(f"{member.name} is not a file of a cache")
                path = Path(self._folders[name], rest)
                if path.exists():
                    continue
                data = file.read()
                if path.name.startswith("__grp__"):  # Triton's list of a kernel's files, by absolute path
                    listed = json.loads(data)["child_paths"]
                    data = json.dumps(
                        {"child_paths": {one: str(path.parent / one) for one in listed}}
                    ).encode()
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
                partial.write_bytes(data)
                partial.replace(path)

    def restore(self) -> None:
        """Call it once a CUDA context is current, before the engine compiles anything."""
        try:
            if (packed := api.get_condition(_KEY)) is not None:
                self.unpack(packed)
        except (OSError, LookupError, ValueError, tarfile.TarError) as error:
            api.log(f"the archive's compile caches are not unpacked, so the engine compiles: {error}")

    def save(self) -> None:
        """It must be the last stage before `ready`, in every start."""
        is_recording = api.get_mode() == api.Mode.RECORD
        api.stage_begin("compile-caches")
        try:
            if is_recording:
                api.put_condition(_KEY, self.pack())
        finally:
            api.stage_end()
