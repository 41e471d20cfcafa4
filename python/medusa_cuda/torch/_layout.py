"""Where the live tensors are. The driver, and so libmedusa.so, sees only the allocator's segments."""

import bisect
import contextlib
import functools
import gc
import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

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

_span = operator.itemgetter("size")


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
    stream: int


class RestoredBlock:
    """A restored output, which the allocator knows nothing of. It lives as long as its tensors."""

    def __init__(self, block: Block, keeps_alive: object) -> None:
        self.block = block
        self.keeps_alive = keeps_alive
        restored_blocks.add(self)


restored_blocks: weakref.WeakSet[RestoredBlock] = weakref.WeakSet()


class Allocated:
    """The allocator's segments and live blocks, from one of its snapshots."""

    def __init__(self, snapshot: list[dict[str, Any]]) -> None:
        self.segments: list[Segment] = []
        self.blocks: dict[int, Block] = {}
        for segment in snapshot:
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
            self.segments.append(
                Segment(addresses, pool, segment["is_expandable"], free, segment["device"], segment["stream"])
            )
        self.sizes = {address: block.size for address, block in self.blocks.items()}

    @functools.cached_property
    def groups(self) -> dict[int, list[int]]:
        """The addresses of the ordinary blocks, by `Block.group`."""
        groups: dict[int, list[int]] = {}
        for address, block in sorted(self.blocks.items()):
            if not block.in_graph_pool:
                groups.setdefault(block.group, []).append(address)
        return groups


class Counters(NamedTuple):
    """The allocator's statistics for one device, which cost far less than a snapshot."""

    blocks: int
    bytes: int
    blocks_freed: int
    bytes_freed: int


def counters(device: int) -> Counters | None:
    """Returns None if the program has reset the statistics, since equal ones then prove nothing."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    blocks, sizes = statistics["allocation"]["all"], statistics["requested_bytes"]["all"]
    if blocks["allocated"] - blocks["freed"] != blocks["current"]:
        return None
    return Counters(blocks["current"], sizes["current"], blocks["freed"], sizes["freed"])


class _Recent:
    """Describes the allocator's live blocks anew only when they have changed."""

    def __init__(self) -> None:
        self._counters: list[Any] = []
        self._outline: object = None
        self._allocated = Allocated([])

    def __call__(self, *, for_totals: bool) -> Allocated:
        """With `for_totals`, only the number and the total size of the blocks are sure to be right."""
        now: list[Any] = list(map(counters, range(torch.cuda.device_count())))
        fields = slice(2 if for_totals else None)
        if not all(now) or [one[fields] for one in now] != [one and one[fields] for one in self._counters]:
            # Temporaries advance the counters, and often leave the same blocks.
            snapshot = torch.cuda.memory_snapshot()
            if (outline := list(map(_outline, snapshot))) != self._outline:
                self._outline, self._allocated = outline, Allocated(snapshot)
            self._counters = now
        return self._allocated


def _outline(segment: dict[str, Any]) -> object:
    blocks = segment["blocks"]
    sizes = [one["state"] == "active_allocated" and one["requested_size"] for one in blocks]
    return segment["address"], segment["segment_pool_id"], segment["stream"], sizes, list(map(_span, blocks))


# Do not use the segments of its result, since empty ones may have come and gone.
recent = _Recent()


class Layout:
    """The live blocks at one moment, with the restored ones."""

    def __init__(self, allocated: Allocated | None = None) -> None:
        self._allocated = allocated or Allocated(torch.cuda.memory_snapshot())
        self.segments = self._allocated.segments
        self._restored = {one.block.address: one.block for one in restored_blocks}

    @functools.cached_property
    def blocks(self) -> dict[int, Block]:
        return self._restored | self._allocated.blocks

    @functools.cached_property
    def sizes(self) -> dict[int, int]:
        restored = {address: block.size for address, block in self._restored.items()}
        return restored | self._allocated.sizes if restored else self._allocated.sizes

    @functools.cached_property
    def _addresses(self) -> list[int]:
        return sorted(self.blocks)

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
        return self._allocated.groups

    def totals(self) -> tuple[int, int]:
        return len(self.sizes), sum(self.sizes.values())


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
