"""Ranks, through a store of torch.distributed, usually the default group's. It needs no GPU or new group."""

import concurrent.futures
import datetime
import functools
import itertools
import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as distributed

from medusa_cuda import api
from medusa_cuda.torch import _support

T = TypeVar("T")

_USUAL_TIMEOUT = 1800  # seconds, as in the library
_LONGEST_TIMEOUT = 24 * 24 * 3600  # a store counts milliseconds in 31 bits
_PATIENCE = 0.9  # of the limit on a vote. The store gives up first, since it can name another host's rank.
_STORE = "the ranks' store, which rank 0 or the launcher keeps,"

_members: list[int] = []  # of the default group, in the order of Medusa's ranks
_rank = 0
_rounds = itertools.count()
_given_store: Any = None


def _store() -> Any:
    return _given_store or distributed.distributed_c10d._get_default_store()


def _limit() -> int:
    """Returns the library's limit on a vote, in seconds."""
    text = os.environ.get("MEDUSA_PEER_TIMEOUT", "")
    return min((int(text) if text.isdecimal() else _USUAL_TIMEOUT) or _LONGEST_TIMEOUT, _LONGEST_TIMEOUT)


def _patience() -> datetime.timedelta:
    return datetime.timedelta(seconds=_PATIENCE * _limit())


def _late(members: Sequence[int], patience: datetime.timedelta) -> TimeoutError:
    who = f"rank {members[0]} has" if len(members) == 1 else f"ranks {', '.join(map(str, members))} have"
    return TimeoutError(f"{who} not joined the vote in {patience.total_seconds():g} s")


def _wait(store: Any, keys: dict[int, str]) -> None:
    """Waits for the key of each of these members, and names those whose keys do not come."""
    patience = _patience()
    try:
        store.wait(list(keys.values()), patience)
    except RuntimeError:  # if the store itself has gone, asking it again raises that
        if missing := [member for member, key in keys.items() if not store.check([key])]:
            raise _late(missing, patience) from None


@functools.cache
def _attempt() -> str:
    """A name that this set of processes shares, and that no earlier set has used.

    When torchrun restarts its workers, the store keeps their old keys. So the first rank makes up a name, and
    `_tell_others` gives it to each other rank under a key which that rank has made up.
    """
    store = _store()
    fresh = uuid.uuid4().hex
    if _rank == 0:
        return fresh
    store.set(f"medusa/asks/{_members[_rank]}", fresh)
    _wait(store, {_members[0]: f"medusa/told/{fresh}"})
    return bytes(store.get(f"medusa/told/{fresh}")).decode()


def _tell_others(store: Any, keys: dict[int, str]) -> None:
    """Answers all ranks in turn until each has set its key, so that a missing one holds up no other."""
    patience = _patience()
    deadline = time.monotonic() + patience.total_seconds()
    missing = list(keys)
    while missing := [member for member in missing if not store.check([keys[member]])]:
        if time.monotonic() > deadline:
            raise _late(missing, patience)
        for member in missing:
            # The question may be an earlier process's, so it is answered until this rank has heard.
            if store.check([f"medusa/asks/{member}"]):
                store.set(f"medusa/told/{bytes(store.get(f'medusa/asks/{member}')).decode()}", _attempt())
        time.sleep(0.001)


def _exchange(data: bytes) -> list[bytes]:
    store = _store()
    number = next(_rounds)
    keys = {member: f"medusa/{_attempt()}/{number}/{member}" for member in _members}
    store.set(keys[_members[_rank]], data)
    if _rank == 0 and number == 0:
        _tell_others(store, keys)
    _wait(store, keys)
    return [bytes(part) for part in store.multi_get(list(keys.values()))]


def allgather(data: bytes) -> list[bytes]:
    if len(_members) < 2:
        return [data]
    try:
        return _exchange(data)
    except distributed.DistNetworkError as error:
        raise ConnectionError(f"{_STORE} has gone: {str(error).splitlines()[0]}") from None


def _within_limit(work: Callable[[], T]) -> T:
    """A client of a stalled store waits for ever, whatever its timeout, so another thread waits."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="medusa-gather", daemon=True)
    thread.start()
    thread.join(_limit())
    if not outcome.done():
        raise TimeoutError(f"{_STORE} has not answered in {_limit()} s")
    return outcome.result()


def set_ranks(rank: int, members: int | Sequence[int], store: Any = None) -> None:
    """Chooses the ranks that restore together, in place of the whole default group. Call it before
    `init_process_group`, and before the first tensor on a GPU.

    `rank` is this process's in the default group, and `members` are those ranks or the group's size.
    Processes that share no group give a `torch.distributed.Store` that all of them reach.
    """
    global _rank, _given_store
    listed = list(range(members)) if isinstance(members, int) else list(members)
    if listed.count(rank) != 1:
        raise ValueError(f"rank {rank} must be among the members once, and they are {listed}")
    if _support.missing_seam() is None:  # otherwise no stage restores, so there is nothing to vote on
        api.set_ranks(listed.index(rank), len(listed), allgather)
    _members[:] = listed
    _rank, _given_store = listed.index(rank), store


def _take_from(group: Any) -> None:
    if group is None or _members or group.size() == 1:
        return
    try:
        set_ranks(group.rank(), group.size())
    except api.MedusaError as error:
        api.log(f"the ranks of torch.distributed are not used: {error}")


def gather(own: T) -> list[T]:
    """Returns the value of every rank. Like a vote, it fails and names a rank that does not come."""
    if _support.missing_seam() is not None:  # then the default group has not been followed
        _take_from(distributed.group.WORLD)
    data = pickle.dumps(own)
    parts = _within_limit(lambda: allgather(data)) if len(_members) > 1 else [data]
    return [pickle.loads(one) for one in parts]


def follow_default_group() -> None:
    """The library must know the rank before the first allocation, which comes long before the first stage."""
    if not api.is_preloaded() or not distributed.is_available() or _support.missing_seam() is not None:
        return
    module = distributed.distributed_c10d
    _take_from(distributed.group.WORLD)
    update = module._update_default_pg

    @functools.wraps(update)
    def update_and_follow(group: Any) -> None:
        update(group)
        _take_from(group)

    module._update_default_pg = update_and_follow
