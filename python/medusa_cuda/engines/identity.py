"""An engine's settings, variables and weights, as tables for `medusa_cuda.torch.configure`."""

import contextlib
import dataclasses
import enum
import fnmatch
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

_SAMPLE_BYTES = 512
_SAMPLES_OF_OPAQUE_FILE = 256
_LARGEST_HEADER = 100 << 20  # safetensors' own limit
_SECRET_NAME = re.compile(
    r"(^|[^a-z])((api_?)?keys?|pass)$|token(?![a-z])|secret|passw|credential|key_id|authoriz|cookie",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^:@/]*:([^@]+)@")
_SHORTEST_SECRET = 8  # shorter text turns up in large files by chance
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _parts(thing: object) -> Iterable[tuple[object, object]]:
    if isinstance(thing, Mapping):
        return thing.items()
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return ((field.name, getattr(thing, field.name, None)) for field in dataclasses.fields(thing))
    if callable(to_dict := getattr(thing, "to_dict", None)) and not isinstance(thing, type):
        return _parts(to_dict())  # a model's config from transformers
    return ()


def _text(thing: object) -> str:
    if isinstance(thing, (set, frozenset)):
        return f"{{{', '.join(sorted(map(_text, thing)))}}}"
    if isinstance(thing, (list, tuple)):
        return f"[{', '.join(map(_text, thing))}]"
    if isinstance(thing, enum.Enum):
        return thing.name
    return thing if isinstance(thing, str) else re.sub(r" at 0x[0-9a-f]+", "", repr(thing))


def settings(name: str, thing: object, omit: Collection[str] = ()) -> dict[str, str]:
    """Every leaf of nested dataclasses and mappings, by its dotted name, unless a shell pattern omits it.

    So a setting that a later release adds is covered, and a miss names the one that differs.
    """
    if matches(name, omit):
        return {}
    parts = list(_parts(thing))
    if not parts:
        return {name: _text(thing)}
    return {key: text for part, one in parts for key, text in settings(f"{name}.{part}", one, omit).items()}


def _with_sets(thing: object) -> object:
    if isinstance(thing, Mapping):
        return {key: _with_sets(one) for key, one in thing.items()}
    return set(thing) if isinstance(thing, list) and all(isinstance(one, str) for one in thing) else thing


def public_fields(thing: object) -> object:
    """Returns the fields of an object that is no dataclass. A list of names counts as a set."""
    fields = {name: one for name, one in getattr(thing, "__dict__", {}).items() if not name.startswith("_")}
    return _with_sets({"class": type(thing).__qualname__} | fields)


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def secrets(*tables: Mapping[str, str]) -> set[str]:
    """Returns what looks like a secret in these tables and in the environment, also in quoted forms."""
    found = set()
    for table in (os.environ, *tables):
        for name, text in table.items():
            found.update(_PASSWORD_IN_URL.findall(text))
            if is_secret(name):
                found.update(text.removeprefix("[").removesuffix("]").removeprefix("Bearer ").split(", "))
    long = [one for one in found if len(one) >= _SHORTEST_SECRET]
    return {form for one in long for form in (one, json.dumps(one)[1:-1], repr(one)[1:-1])}


def versions(packages: Iterable[str]) -> dict[str, str | None]:
    """Returns each package's version, or None if it is not installed."""
    found: dict[str, str | None] = dict.fromkeys(packages)
    for package in found:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def variables(patterns: Collection[str], omit: Collection[str] = ()) -> dict[str, str]:
    """The environment variables that are set and match a shell pattern."""
    return {
        name: text
        for name, text in sorted(os.environ.items())
        if matches(name, patterns) and not matches(name, omit)
    }


def _samples(file: BinaryIO, size: int) -> Iterator[bytes]:
    offsets: Iterable[int] = range(0, size, max(size // _SAMPLES_OF_OPAQUE_FILE, _SAMPLE_BYTES))
    if file.name.endswith(".safetensors"):
        length = int.from_bytes(file.read(8), "little")
        try:
            header = file.read(min(length, _LARGEST_HEADER))
            tensors = (one for key, one in json.loads(header).items() if key != "__metadata__")
            offsets = sorted(8 + length + one["data_offsets"][0] for one in tensors)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ValueError(f"{file.name} has no safetensors header") from None
        yield header
    for offset in offsets:
        yield os.pread(file.fileno(), _SAMPLE_BYTES, offset)


def weight_files(path: str | os.PathLike[str]) -> list[Path]:
    """Those of a model's folder, or the file itself."""
    if Path(path).is_file():
        return [Path(path)]
    return sorted(file for pattern in _WEIGHT_FILES for file in Path(path).glob(pattern))


def weights(files: Iterable[str | os.PathLike[str]]) -> str:
    """A digest of the files' sizes, every tensor's name, type and shape, and its first 512 bytes.

    Graphs read weights from memory, so only what the host takes from them can be out of date: shapes, and
    scalars such as scales. Those are covered whole. Files of other formats are sampled evenly.
    """
    digests = []
    for path in files:
        size = os.path.getsize(path)
        digest = hashlib.sha256(str(size).encode())
        with open(os.fspath(path), "rb") as file:
            for sample in _samples(file, size):
                digest.update(sample)
        digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
