"""The files of the compile caches that an archive carries, and how one is put in place."""

import io
import json
import os
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

_TRANSIENT = ("*.lock", "lock", "*.tmp", "*.pyc", "*.log", "tmp.*/*")
_WEIGHTS = ("*.safetensors", "*.gguf")
_ABOUT_THE_NODE = ("gpu_p2p_access_cache_*",)  # engines keep which GPUs reach each other among their caches


def may_be_carried(path: Path) -> bool:
    return not any(map(path.match, _TRANSIENT + _WEIGHTS + _ABOUT_THE_NODE))


class File(NamedTuple):
    cache: str
    name: str  # its path inside the cache's folder
    data: bytes

    def _contents_at(self, path: Path) -> bytes:
        if not path.name.startswith("__grp__"):
            return self.data
        # This is Triton's list of a kernel's files, by absolute path.
        listed = json.loads(self.data)["child_paths"]
        return json.dumps({"child_paths": {one: str(path.parent / one) for one in listed}}).encode()

    def _meets_link(self, folder: str) -> bool:
        name = Path(self.name)
        return any(Path(folder, one).is_symlink() for one in (name, *name.parents[:-1]))

    def differs_in(self, folder: str) -> bool:
        """Returns whether the folder has another file of this name, or a link in the way of a new one."""
        path = Path(folder, self.name)
        return path.read_bytes() != self._contents_at(path) if path.exists() else self._meets_link(folder)

    def write(self, folder: str) -> None:
        """The file appears whole, since ranks and replicas share these folders."""
        path = Path(folder, self.name)
        if self._meets_link(folder):
            raise ValueError(f"a link leads {path} out of its cache")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
        partial.write_bytes(self._contents_at(path))
        partial.replace(path)


def files_in(packed: bytes, caches: Collection[str]) -> Iterator[File]:
    """Raises ValueError for a member that is not a file inside one of these caches."""
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        for member in tar:
            cache, _, name = member.name.partition("/")
            file = tar.extractfile(member) if member.isfile() else None
            if file is None or cache not in caches or name.startswith("/") or ".." in Path(name).parts:
                raise ValueError(f"{member.name} is not a file of a cache")
            if may_be_carried(Path(name)):  # an older release's archive can hold others
                yield File(cache, name, file.read())
