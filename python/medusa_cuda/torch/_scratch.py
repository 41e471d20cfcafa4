"""Tells the library which bytes of the allocator's segments need neither saving nor comparing."""

import weakref

import torch

from medusa_cuda import _driver, api
from medusa_cuda.torch import _layout, _lazy_state, _paths, _support

# A storage's Python object lives as long as any tensor on it.
_storages: list["weakref.ref[torch.UntypedStorage]"] = []


def scratch(*things: object) -> None:
    """Says that nothing depends on what stages leave in the memory of these tensors, as in a KV cache that is
    written before it is read. Objects that hold tensors will do too. It covers each tensor's whole storage.
    """
    if api.get_mode() in (api.Mode.RECORD, api.Mode.CHECK) and _support.missing_seam() is None:
        tensors: list[torch.Tensor] = [one for _, one in _paths.walk({"": things}) if _paths.view_of(one)]
        _storages.extend(weakref.ref(one.untyped_storage()) for one in tensors)


def is_scratch(tensor: torch.Tensor) -> bool:
    return any(reference() is tensor.untyped_storage() for reference in _storages)


def mark(layout: _layout.Layout) -> None:
    """Replaces the marks in the segments, since blocks are reused."""
    ranges = [api.Range(block.address, block.span) for block in _lazy_state.own_blocks(layout)]
    for segment in layout.segments:
        api.unmark_scratch(*segment.addresses)
        # A graph's own memory holds nothing until it is replayed.
        ranges += [segment.addresses] if segment.pool in _layout.graph_pools else segment.free
    ranges += (api.Range(one.address + one.size, one.span - one.size) for one in layout.blocks.values())
    ranges += (api.Range(one.data_ptr(), one.nbytes()) for ref in _storages if (one := ref()) is not None)
    for one in ranges:
        if one.size != 0:
            api.mark_scratch(*one)


def _allocation_count() -> int:
    return int(torch.cuda.memory_stats_as_nested_dict()["allocation"]["all"]["allocated"])


def zero_free_blocks() -> None:
    """Erases what a stage's temporaries left on the current device. A later `torch.empty` would inherit that
    in a normal start and not in a restored one, and capture would have a difference to explain."""
    torch.cuda.synchronize()
    device, stream, count = torch.cuda.current_device(), torch.cuda.current_stream(), _allocation_count()
    segments = _layout.Layout().segments
    if _allocation_count() != count:  # another thread is making tensors, and may be given these blocks
        return
    for segment in segments:
        if segment.pool == _layout.DEFAULT_POOL and segment.device == device:
            for block in segment.free:
                _driver.zero(block.address, block.size, stream.cuda_stream)
    stream.synchronize()
