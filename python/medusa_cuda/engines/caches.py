"""Carries compile caches in the archive, for a machine that has none.

    caches = Caches({"vllm": cache_root, **compiler_folders()})    # early: it notes which files are used
    caches.restore()
    ...                                                            # the engine's start, with its stages
    caches.save()

The files are a condition of the last stage, which a later start can read before its first.

Tuners keep their choices in these caches, and two tunings can choose differently. Restored graphs hold the
kernels that were chosen at capture, so a restored start must find the capture's files and no others in their
place. Otherwise its eager passes would compute with other kernels than its graphs. No file of the user's is
replaced for that. A cache that has another version of a file is set aside, and the start uses a new folder
inside it.
"""

import contextlib
import getpass
import hashlib
import io
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from medusa_cuda import api
from medusa_cuda.engines import carried, inductor
from medusa_cuda.engines.opened import OpenedFolders

_IN_TRITON_HOME = ".triton/cache"
_MOST_BYTES = 1 << 30
FILES_KEY = "compile-caches#files"
_FOLDERS_KEY = "compile-caches#folders"
_TRITON_KEY = "compile-caches#triton-was-kept-in-place"


def compiler_folders() -> dict[str, str]:
    """Where Triton and Inductor keep their caches, unless an engine moves them into its own."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    triton = os.path.join(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), _IN_TRITON_HOME)
    return {
        "triton": os.environ.get("TRITON_CACHE_DIR") or triton,
        "inductor": os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        or os.path.join(tempfile.gettempdir(), f"torchinductor_{user}"),
    }


def _usual_variables() -> dict[str, str]:
    """The variable that moves each known cache, and leaves the engine's use of it as it is.

    Engines and Inductor put Triton's files into their own caches unless TRITON_CACHE_DIR is set. Setting it
    only for a checking start would make that start look for them in another place than a pod does.
    """
    return {
        "triton": "TRITON_CACHE_DIR" if os.environ.get("TRITON_CACHE_DIR") else "TRITON_HOME",
        "inductor": "TORCHINDUCTOR_CACHE_DIR",
        "vllm": "VLLM_CACHE_ROOT",
        "sglang": "SGLANG_CACHE_DIR",
    }


def is_new_archive() -> bool:
    """Returns whether this start records with no archive to follow. Under `medusa verify` it has one."""
    return api.get_mode() == api.Mode.RECORD and api.get_condition(FILES_KEY) is None


def _hub_folders() -> set[str]:
    """Hugging Face's, with models and access tokens. They may lie inside a cache's folder."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folders = (usual, os.environ.get("HF_HOME"), os.environ.get("HF_HUB_CACHE"))
    return {os.path.realpath(os.path.expanduser(one)) for one in folders if one}


class Caches:
    """`folders` gives each cache a name, which means the same in another start wherever the cache is.

    `variables` gives, by the same names, the environment variable that moves a cache, or None if it has none.
    Capture points those at empty folders in its checking start. The usual names need no entry.
    """

    def __init__(self, folders: Mapping[str, str], variables: Mapping[str, str | None] | None = None) -> None:
        self._folders = {name: os.path.abspath(folder) for name, folder in folders.items()}
        self._variables = {**_usual_variables(), **(variables or {})}
        self._packed: set[Path] = set()
        self._is_triton_kept = False
        self._seconds = 0.0
        self._began = time.time() - 1  # files' times come from a coarser clock
        self._earlier: set[Path] = set()  # the files that a recording start found
        self._opened: OpenedFolders | None = None
        if api.get_mode() == api.Mode.RECORD:
            found = {folder: files for _, folder, files in self._walk()}
            self._earlier.update(*found.values())
            self._opened = OpenedFolders(found)

    def folder(self, name: str) -> str | None:
        """Returns where a cache is, if there is one of that name. `restore` may move it."""
        return self._folders.get(name)

    def _walk(self) -> Iterator[tuple[str, str, list[Path]]]:
        """Yields each folder of each cache, with the cache's name and the files that may be carried."""
        hub = _hub_folders()
        for name, root in self._folders.items():
            for folder, inner, files in os.walk(root):
                if os.path.realpath(folder) in hub:
                    inner.clear()
                    continue
                paths = (Path(folder, file) for file in sorted(files))
                yield name, folder, list(filter(carried.may_be_carried, paths))

    def _new_files(self) -> Iterator[tuple[str, Path]]:
        """Those that this start wrote, and all of each folder that it read in. A cache serves many models."""
        used = self._opened.so_far() if self._opened is not None else set()
        for name, folder, paths in self._walk():
            for path in paths:
                if path in self._packed:
                    continue
                with contextlib.suppress(OSError):  # another rank has renamed it
                    if path.is_file() and (folder in used or path.stat().st_mtime >= self._began):
                        yield f"{name}/{path.relative_to(self._folders[name])}", path

    def _filled(self) -> set[str]:
        """The caches that have gained a file. Rewriting one does not count, since warm starts do that too."""
        filled = set()
        for name, _, paths in self._walk():
            for path in paths:
                with contextlib.suppress(OSError):
                    if path not in self._earlier and path.stat().st_size > 0:
                        filled.add(name)
        return filled

    def pack(self, secrets: Collection[str] = ()) -> bytes:
        """Returns the files that this start has used, except those with a secret and those packed before."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as tar:
            for name, path in self._new_files():
                with contextlib.suppress(OSError):
                    if packed.tell() + path.stat().st_size > _MOST_BYTES:
                        api.log(f"{path} is not carried in the archive: the caches are over 1 GiB.")
                        continue
                    data = path.read_bytes()
                    if any(os.fsencode(secret) in data for secret in secrets):
                        api.log(f"{path} is not carried in the archive: it holds a secret.")
                        continue
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
                    self._packed.add(path)
        return packed.getvalue()

    def unpack(self, packed: bytes) -> None:
        """Adds the packed files that the caches lack."""
        for file in carried.files_in(packed, self._folders):
            if not os.path.exists(os.path.join(self._folders[file.cache], file.name)):
                file.write(self._folders[file.cache])

    def _set_aside_other_versions(self, packed: bytes) -> None:
        """Moves each cache that has another version of a packed file to a folder of this archive's own."""
        moved = set()
        for file in carried.files_in(packed, self._folders):
            if file.cache not in moved and file.differs_in(self._folders[file.cache]):
                self._move(file, f"medusa-{hashlib.sha256(packed).hexdigest()[:16]}")
                moved.add(file.cache)
            if file.differs_in(self._folders[file.cache]):  # an earlier start has rewritten Medusa's copy
                file.write(self._folders[file.cache])

    def _move(self, differing: carried.File, subfolder: str) -> None:
        folder, variable = self._folders[differing.cache], self._variables.get(differing.cache)
        found = f"{os.path.join(folder, differing.name)} is not the file that the capture used"
        if variable is None:
            raise ValueError(f"{found}, and no variable moves that cache")
        os.environ[variable] = own = os.path.join(folder, subfolder)
        self._folders[differing.cache] = (
            os.path.join(own, _IN_TRITON_HOME) if variable == "TRITON_HOME" else own
        )
        if api.get_mode() != api.Mode.CHECK:  # a checking start's caches are not the user's
            api.log(f"{found}, so this start keeps that cache in {own}.")

    def restore(self) -> None:
        """Call it once a CUDA context is current, before the engine compiles anything."""
        began = time.perf_counter()
        try:
            if (packed := api.get_condition(FILES_KEY)) is not None:
                self._set_aside_other_versions(packed)
                self.unpack(packed)
            at_capture = json.loads(api.get_condition(_FOLDERS_KEY) or "{}")
            inductor.follow_moves({old: self._folders.get(name, old) for name, old in at_capture.items()})
        except (OSError, LookupError, ValueError, tarfile.TarError) as error:
            api.fail_later_stages(f"the archive's compile caches cannot be unpacked ({error})")
        if api.get_mode() != api.Mode.RECORD:
            self.count_seconds(time.perf_counter() - began)

    def keep_triton_in_place(self) -> None:
        """Stops Inductor from moving Triton's cache into its own, by setting TRITON_CACHE_DIR to where it is.

        Inductor moves it on first compiling a kernel. A start that only loads compiled code would then look
        in another folder than the start that filled it, and would compile and tune again. An archive that
        was captured without this call has the files where Inductor put them, and is restored that way.
        """
        if is_new_archive() or api.get_condition(_TRITON_KEY) is not None:
            os.environ.setdefault("TRITON_CACHE_DIR", self._folders["triton"])
            self._is_triton_kept = True

    def count_seconds(self, seconds: float) -> None:
        """Adds the time of making or loading something that is saved with the caches to their stage's."""
        self._seconds += seconds

    def save(self, conditions: Mapping[str, bytes] | None = None, secrets: Collection[str] = ()) -> None:
        """It must be the last stage before `ready`, in every start. It also saves `conditions`."""
        is_recording = api.get_mode() == api.Mode.RECORD
        api.stage_begin("compile-caches")
        try:
            api.set_stage_time(self._seconds)  # a normal start does not pack, so skipping that saves nothing
            if is_recording:
                api.put_condition(FILES_KEY, self.pack(secrets))
                api.put_condition(_FOLDERS_KEY, json.dumps(self._folders).encode())
                for key, data in (conditions or {}).items():
                    api.put_condition(key, data)
                if self._is_triton_kept:
                    api.put_condition(_TRITON_KEY, b"yes")
                filled = self._filled()
                for name in self._folders:
                    api.note_cache(self._variables.get(name), was_filled=name in filled)
        finally:
            if self._opened is not None:
                self._opened.close()
            api.stage_end()
