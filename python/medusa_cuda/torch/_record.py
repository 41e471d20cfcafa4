"""All that this package saves with a stage, and its form in the archive.

Most of a record is the same from one stage to the next, since it describes the model. Such a *piece* is
stored with the first stage that has it, and the next stages give only its digest. That is safe because a
stage restores only after all the saved stages before it.
"""

import collections
import hashlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from medusa_cuda.torch import _random, _results
from medusa_cuda.torch._conditions import Condition
from medusa_cuda.torch._fingerprint import Fingerprint
from medusa_cuda.torch._used import Group

_STAGES_KEPT = 4  # a record may refer to the pieces of this many saved stages before it

_written: collections.deque[set[bytes]] = collections.deque(maxlen=_STAGES_KEPT)
_read: collections.deque[dict[bytes, Any]] = collections.deque(maxlen=_STAGES_KEPT)


class Record(NamedTuple):
    condition: Condition
    result: _results.Saved
    segments: list[int]  # that the stage added to its pool
    is_expandable: bool
    random_offset: int  # how far it advanced the GPU's generator, unless `random` says that
    fingerprint: Fingerprint | None = None  # None under the rules of `_listed`, and in a series
    # The name, address and size of each tracked tensor that the stage does not use.
    unused_names: Sequence[tuple[str, int, int]] = ()
    random: _random.Saved | None = None  # if its graphs draw random numbers
    # In older archives, a stage whose graphs draw random numbers always runs.
    may_have_random_graphs: bool = False


def _plain(thing: Any) -> Any:
    """Only built-in types are stored, so that the classes here are free to move."""
    if isinstance(thing, Group):
        return _plain((thing.paths, thing.tensors, thing.blocks))
    if isinstance(thing, tuple):
        return tuple(map(_plain, thing))
    return [_plain(one) for one in thing] if isinstance(thing, list) else thing


def _with_pieces(record: Record, change: Callable[[Any], Any], change_group: Callable[[Any], Any]) -> Record:
    """Returns the record with each of its pieces changed."""
    condition, fingerprint = record.condition, record.fingerprint
    return record._replace(
        condition=condition._replace(
            switches=change(condition.switches),
            namesakes=change(condition.namesakes),
            groups=list(map(change_group, condition.groups)),
        ),
        fingerprint=fingerprint
        and fingerprint._replace(
            methods=change(fingerprint.methods),
            names=change(fingerprint.names),
            inner=change(fingerprint.inner),
        ),
        unused_names=change(record.unused_names),
    )


class Encoded:
    def __init__(self, record: Record) -> None:
        self._digests: set[bytes] = set()
        self._new: dict[bytes, Any] = {}
        fields = _plain(_with_pieces(record, self._share, self._share))
        self.data = pickle.dumps({"pieces": self._new, "record": fields}, protocol=5)

    def _share(self, piece: Any) -> bytes:
        piece = _plain(piece)
        digest = hashlib.sha256(ascii(piece).encode()).digest()[:16]
        self._digests.add(digest)
        if not any(digest in earlier for earlier in _written):
            self._new[digest] = piece
        return digest

    def note_saved(self) -> None:
        _written.append(self._digests)


def decode(data: bytes) -> Record:
    """Call it for each saved stage, in order."""
    stored = pickle.loads(data)
    has_pieces = isinstance(stored, dict)  # older records are plain tuples, with fewer fields
    condition, (pickled, storages, objects, graphs), *rest = stored["record"] if has_pieces else stored
    saved = _results.Saved(pickled, list(map(_results.Storage._make, storages)), objects, graphs)
    record = Record(Condition(*condition), saved, *rest)
    record = record._replace(
        fingerprint=record.fingerprint and Fingerprint(*record.fingerprint),
        random=record.random and _random.Saved(*record.random),
    )
    if not has_pieces:
        return record
    pieces: dict[bytes, Any] = {}

    def take(digest: bytes, make: Callable[[Any], Any] = lambda piece: piece) -> Any:
        earlier = next((one for one in reversed(_read) if digest in one), None)
        return pieces.setdefault(digest, earlier[digest] if earlier else make(stored["pieces"][digest]))

    record = _with_pieces(record, take, lambda digest: take(digest, lambda piece: Group(*piece)))
    _read.append(pieces)
    return record
