"""Where the live tensors are. The driver, and so libmedusa.so, sees only the allocator's segments."""

import bisect
import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from medusa_cuda.api import Range

PoolId = tuple[int, int]

DEFAULT_POOL = (0, 0)
# The allocator's pools that stages have captured into. All other memory is "ordinary".
graph_pools: set[PoolId] = set()
# Those that hold nothing but cuBLAS's workspaces, which are no tensors.
workspace_pools: set[PoolId] = set()
# The pools for tensors that are made while a module is imported. Equal starts need not all have such tensors.
import_pools: set[PoolId] = set()


class Block(NamedTuple):
    address: int
    size: int  # as requested
    span: int  # as rounded
    in_graph_pool: bool = False
    stream: int = 0
    in_import_pool: bool = False

    @property
    def group(self) -> int:
        """Blocks of one group could take each other's places."""
        return -self.size if self.in_import_pool else self.size


class Segment(NamedTuple):
    addresses: Range
    pool: PoolId
    is_expandable: bool
    free: list[Range]
    device: int


class RestoredBlock:
    """A restored output, which the allocator knows nothing of. It lives as long as its tensors."""

    def __init__(self, block: Block, keeps_alive: object) -> None:
        self.block = block
        self.keeps_alive = keeps_alive
        restored_blocks.add(self)


restored_blocks: weakref.WeakSet[RestoredBlock] = weakref.WeakSet()


class Layout:
    """The live blocks at one moment."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.blocks = {one.block.address: one.block for one in restored_blocks}
        for segment in torch.cuda.memory_snapshot():
            pool = tuple(segment["segment_pool_id"])
            free = []
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated" and pool not in workspace_pools:
                    self.blocks[address] = Block(
                        address,
                        block["requested_size"],
                        block["size"],
                        pool in graph_pools,
                        segment["stream"],
                        pool in import_pools,
                    )
                else:
                    free.append(Range(address, block["size"]))
                address += block["size"]
            addresses = Range(segment["address"], segment["total_size"])
            self.segments.append(Segment(addresses, pool, segment["is_expandable"], free, segment["device"]))
        self._addresses = sorted(self.blocks)

    def overlapping(self, wanted: Range) -> list[Block]:
        first = max(bisect.bisect_right(self._addresses, wanted.address) - 1, 0)
        last = bisect.bisect_left(self._addresses, wanted.end)
        blocks = (self.blocks[address] for address in self._addresses[first:last])
        return [block for block in blocks if block.address + block.span > wanted.address]

    def blocks_used(self, used: Iterable[Range]) -> set[Block]:
        found: set[Block] = set()
        for one in used:
            # A pointer may be to the end of an array.
            found.update(self.overlapping(one) or self.overlapping(Range(one.address - 1, 1)))
        return found

    def added_since(self, earlier: "Layout") -> list[Block]:
        return [
            block for _, block in sorted(self.blocks.items()) if earlier.blocks.get(block.address) != block
        ]

    def addresses_by_group(self) -> dict[int, list[int]]:
        """Of the ordinary blocks."""
        groups: dict[int, list[int]] = {}
        for address in self._addresses:
            block = self.blocks[address]
            if not block.in_graph_pool:
                groups.setdefault(block.group, []).append(address)
        return groups

    def totals(self) -> tuple[int, int]:
        return len(self.blocks), sum(block.size for block in self.blocks.values())


@contextlib.contextmanager
def allocating_in(device: int, pool: PoolId) -> Iterator[None]:
    """Inside this block, this thread's new tensors on `device` come from `pool`."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


def release_cache(*, collect: bool) -> None:
    """Leaves the allocator with live blocks alone, so that temporaries leave no trace on later addresses."""
    if collect:
        gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    release_pinned = getattr(torch._C, "_host_emptyCache", None)
    if release_pinned is not None:
        release_pinned()


def any_overlap(ranges: Iterable[Range], sorted_ranges: list[Range]) -> Range | None:
    """The first of `ranges` in which one of `sorted_ranges` starts."""
    for one in ranges:
        index = bisect.bisect_left(sorted_ranges, (one.address, 0))
        if index < len(sorted_ranges) and sorted_ranges[index].address < one.end:
            return one
    return None
