"""A pack is a file of values that are found by their keys. Several processes can append to it at once.

An entry is a header of 40 bytes and then the value. The header holds the key (16 bytes), the value's digest
(16 bytes) and the value's length (8 bytes, little-endian). A damaged entry is not found.
"""

import os
from _blake2 import blake2b  # hashlib would load OpenSSL, and has modules of its own to compile
from _io import FileIO  # `open` may be replaced, as results.py does to watch a call

_HEADER_BYTES = 40


def digest(*parts: bytes) -> bytes:
    return blake2b(b"".join(parts), digest_size=16).digest()


class Pack:
    """It keeps no descriptor open, since programs close and count those."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._places: dict[bytes, tuple[int, int, bytes]] = {}  # each key's offset, length and digest
        self._indexed = 0

    def find(self, key: bytes) -> bytes | None:
        try:
            with FileIO(self._path) as file:
                self._index_until(key, file.fileno())
                offset, length, checksum = self._places[key]
                data = os.pread(file.fileno(), length, offset)
        except (OSError, KeyError):
            return None
        return data if digest(data) == checksum else None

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
            with FileIO(self._path, "a") as file:
                file.write(key + digest(data) + len(data).to_bytes(8, "little") + data)
        except OSError:  # the program has changed its user, or the disk is full
            return
