"""What PyTorch creates at first use and then keeps. It is created here, before a stage, at every start, so
that it does not look like something that escaped from the stage."""

import gc
import threading
from collections.abc import Callable

import torch

from medusa_cuda import api
from medusa_cuda.torch import _layout, _paths
from medusa_cuda.torch._layout import Block, Layout

_side_streams: dict[int, torch.cuda.Stream] = {}
_primed: set[tuple[int, int, int]] = set()
_workspaces: set[Block] = set()
# A graph that is never captured. While one is registered, the generator keeps the same two tensors.
_anchors: dict[int, torch.cuda.CUDAGraph] = {}
_seed_blocks: dict[int, list[Block]] = {}


def side_stream() -> torch.cuda.Stream:
    """One for all captures on a device, since a pool's memory is shared only within a stream."""
    device = torch.cuda.current_device()
    if device not in _side_streams:
        _side_streams[device] = torch.cuda.Stream()
    return _side_streams[device]


def _blocks_left_by(work: Callable[[], None]) -> list[Block]:
    if api.get_mode() not in (api.Mode.RECORD, api.Mode.CHECK) or not _layout.can_be_read():
        work()
        return []
    before = Layout()
    work()
    return Layout().added_since(before)


def _multiply() -> None:
    square = torch.empty(16, 16, dtype=torch.float32, device="cuda")
    torch.mm(square, square)
    torch.addmm(square[0], square, square)  # cuBLASLt has a workspace of its own


def _anchor() -> None:
    device = torch.cuda.current_device()
    anchor = _anchors[device] = torch.cuda.CUDAGraph()
    if torch.__version__ < "2.13":  # later ones give each capture that needs them its own
        anchor.register_generator_state(torch.cuda.default_generators[device])


def _earlier_workspaces(stream: torch.cuda.Stream) -> list[Block]:
    """Those that the program's own matrix products created: of the same sizes, and no tensor's."""
    sizes = {block.size for block in _workspaces}
    if not sizes:
        return []
    tensors = (one for one in gc.get_objects() if _paths.is_tensor(one) and _paths.view_of(one))
    taken = {one.untyped_storage().data_ptr() for one in tensors}
    return [
        block
        for block in Layout().blocks.values()
        if block.size in sizes and block.stream == stream.cuda_stream and block.address not in taken
    ]


def prime(*streams: torch.cuda.Stream) -> None:
    device = torch.cuda.current_device()
    for stream in (side_stream(), *streams):
        key = (threading.get_ident(), device, stream.cuda_stream)
        if key in _primed:
            continue
        _primed.add(key)
        with torch.inference_mode(False), torch.autocast("cuda", enabled=False), torch.cuda.stream(stream):
            _workspaces.update(_blocks_left_by(_multiply))
            _workspaces.update(_earlier_workspaces(stream))
            if device not in _anchors:
                _seed_blocks[device] = _blocks_left_by(_anchor)


def seed_blocks() -> list[Block]:
    """The generator's seed and offset, which a graph reads if it draws random numbers."""
    return _seed_blocks[torch.cuda.current_device()]


def own_blocks(layout: Layout) -> list[Block]:
    """Those of all these blocks that are still there. Nothing reads them before writing them."""
    _workspaces.intersection_update(layout.blocks.values())
    return [*_workspaces, *(block for blocks in _seed_blocks.values() for block in blocks)]
