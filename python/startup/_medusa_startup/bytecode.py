"""Carries the bytecode of modules that have no valid .pyc file, as in an image built without them.

A recording start appends what it has to compile to one file, the pack. A later start that has to compile
looks there first. An entry is found by a digest of the source, so it cannot be stale, and has a
checksum, so a damaged one is compiled again.

A program's own modules may hold secrets, so their code is masked with a key that is made from the source.

An entry is a header of 40 bytes and then the marshalled code. The header holds the key (16 bytes), the code's
digest (16 bytes) and the code's length (8 bytes, little-endian).
"""

import _imp
import marshal
import os
import sys
from _blake2 import blake2b  # hashlib would load OpenSSL, and has modules of its own to compile
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader
from _sha3 import shake_128

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType

_HEADER_BYTES = 40


def _digest(*parts: bytes) -> bytes:
    return blake2b(b"".join(parts), digest_size=16).digest()


class Pack:
    """It keeps no descriptor open, since programs close and count those."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._places: dict[bytes, tuple[int, int, bytes]] = {}  # each key's offset, length and digest
        self._indexed = 0

    def find(self, key: bytes) -> bytes | None:
        try:
            with open(self._path, "rb", buffering=0) as file:
                self._index_until(key, file.fileno())
                offset, length, digest = self._places[key]
                data = os.pread(file.fileno(), length, offset)
        except (OSError, KeyError):
            return None
        return data if _digest(data) == digest else None

    def _index_until(self, wanted: bytes, descriptor: int) -> None:
        size, offset = os.fstat(descriptor).st_size, self._indexed
        while wanted not in self._places and offset + _HEADER_BYTES <= size:
            header = os.pread(descriptor, _HEADER_BYTES, offset)
            length = int.from_bytes(header[32:], "little")
            if offset + _HEADER_BYTES + length > size:  # another process is still writing it
                return
            self._places[header[:16]] = (offset + _HEADER_BYTES, length, header[16:32])
            self._indexed = offset = offset + _HEADER_BYTES + length

    def add(self, key: bytes, data: bytes) -> None:
        """One write appends the whole entry, so several processes can add theirs at once."""
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(self._path, "ab", buffering=0) as file:
                file.write(key + _digest(data) + len(data).to_bytes(8, "little") + data)
        except OSError:  # the program has changed its user, or the disk is full
            return


def _is_installed(path: str) -> bool:
    return "-packages/" in path or path.startswith(os.path.dirname(os.__file__) + "/")


def _masked(data: bytes, secret: bytes) -> bytes:
    """Masks the data, or unmasks it. Only someone who has `secret` can do either."""
    mask = shake_128(secret).digest(len(data))
    return (int.from_bytes(data, "little") ^ int.from_bytes(mask, "little")).to_bytes(len(data), "little")


class _Found(Exception):
    """Carries the code out of Python's loader, which would go on to write a .pyc file."""


def install(path: str, is_recording: bool) -> None:
    if not is_recording and not os.path.exists(path):
        return
    pack = Pack(path)
    usual_way, usual_compiler = SourceFileLoader.get_code, SourceFileLoader.source_to_code
    options = MAGIC_NUMBER + f"{sys.flags.optimize} {'no_debug_ranges' in sys._xoptions}".encode()

    class CarryingLoader(SourceFileLoader):
        def source_to_code(self, data: bytes, path: str) -> "CodeType":  # type: ignore[override]
            is_open = _is_installed(path)
            identity = b"%b %d %b" % (options, is_open, data)
            key = _digest(identity)
            if (carried := pack.find(key)) is not None:
                code: CodeType = marshal.loads(carried if is_open else _masked(carried, identity))
                _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
                raise _Found(code)
            code = usual_compiler(self, data, path)
            if is_recording:
                compiled = marshal.dumps(code)
                pack.add(key, compiled if is_open else _masked(compiled, identity))
            return code

    def get_code(loader: SourceFileLoader, fullname: str) -> "CodeType | None":
        # Test runners and type checkers put in compilers of their own, which make other code.
        is_usual = type(loader) is SourceFileLoader and SourceFileLoader.source_to_code is usual_compiler
        if is_usual and not vars(loader).keys() & {"source_to_code", "get_data"}:
            loader = CarryingLoader(loader.name, loader.path)
        try:
            return usual_way(loader, fullname)
        except _Found as found:
            code: CodeType = found.args[0]
            return code

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]
