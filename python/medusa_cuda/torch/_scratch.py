"""Tells the library which bytes of the allocator's segments need neither saving nor comparing."""

import weakref

import torch

from medusa_cuda import api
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
