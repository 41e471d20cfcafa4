"""Ranks, through the store of torch.distributed's default group. That needs no GPU and no new group."""

import functools
import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

import torch.distributed as distributed

from medusa_cuda import api
from medusa_cuda.torch import _support

_members: list[int] = []  # of the default group, in the order of Medusa's ranks
_rank = 0
_rounds = itertools.count()


@functools.cache
def _attempt() -> str:
    """A name that this set of processes shares, and that no earlier set has used.

    When torchrun restarts its workers, the store keeps their old keys. So the first rank makes up a name, and
    gives it to each other rank under a key which that rank has made up.
    """
    store = distributed.distributed_c10d._get_default_store()
    fresh = uuid.uuid4().hex
    if _rank != 0:
        store.set(f"medusa/asks/{_members[_rank]}", fresh)
        name = bytes(store.get(f"medusa/told/{fresh}")).decode()
        store.set(f"medusa/{name}/knows/{_members[_rank]}", "")
        return name
    deadline = time.monotonic() + store.timeout.total_seconds()
    for member in _members[1:]:
        while not store.check([f"medusa/{fresh}/knows/{member}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {member} has not begun its first stage")
            # The question may be an earlier process's, so it is answered until this rank has heard.
            if store.check([f"medusa/asks/{member}"]):
                store.set(f"medusa/told/{bytes(store.get(f'medusa/asks/{member}')).decode()}", fresh)
            time.sleep(0.001)
    return fresh


def allgather(data: bytes) -> list[bytes]:
    if len(_members) < 2:
        return [data]
    store = distributed.distributed_c10d._get_default_store()
    number = next(_rounds)
    keys = [f"medusa/{_attempt()}/{number}/{member}" for member in _members]
    store.set(keys[_rank], data)
    return [bytes(part) for part in store.multi_get(keys)]


def set_ranks(rank: int, members: int | Sequence[int]) -> None:
    """Chooses the ranks that restore together, in place of the whole default group. Call it before
    `init_process_group`, and before the first tensor on a GPU.

    `rank` is this process's in the default group, and `members` are those ranks or the group's size.
    """
    global _rank
    listed = list(range(members)) if isinstance(members, int) else list(members)
    if listed.count(rank) != 1:
        raise ValueError(f"rank {rank} must be among the members once, and they are {listed}")
    if _support.missing_seam() is not None:  # no stage restores, so there is nothing to agree on
        return
    api.set_ranks(listed.index(rank), len(listed), allgather)
    _members[:] = listed
    _rank = listed.index(rank)


def _take_from(group: Any) -> None:
    if group is None or _members or group.size() == 1:
        return
    try:
        set_ranks(group.rank(), group.size())
    except api.MedusaError as error:
        api.log(f"the ranks of torch.distributed are not used: {error}")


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
