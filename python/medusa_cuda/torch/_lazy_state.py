"""What PyTorch creates at first use and then keeps. It is created here, before a stage, at every start, so
that it does not look like something that escaped from the stage."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Iterable, Iterator

import torch
from torch.nn.attention import SDPBackend

from medusa_cuda import api
from medusa_cuda.torch import _layout, _paths, _random, _support
from medusa_cuda.torch._layout import Block, Layout

_side_streams: dict[int, torch.cuda.Stream] = {}


def side_stream() -> torch.cuda.Stream:
    """One for all captures on a device, since a pool's memory is shared only within a stream."""
    device = torch.cuda.current_device()
    if device not in _side_streams:
        _side_streams[device] = torch.cuda.Stream()
    return _side_streams[device]


@contextlib.contextmanager
def capturing_on_side_stream() -> Iterator[None]:
    """Meanwhile that is the default of `torch.cuda.graph`, whose own would get a workspace in mid-stage."""
    earlier = getattr(torch.cuda.graph, "default_capture_stream", None)
    torch.cuda.graph.default_capture_stream = side_stream()
    try:
        yield
    finally:
        torch.cuda.graph.default_capture_stream = earlier


def _is_capturing_start() -> bool:
    return api.get_mode() in (api.Mode.RECORD, api.Mode.CHECK)


class _Workspaces:
    """Those of cuBLAS on one device: one or two for each thread and stream.

    Some releases free a stream's whenever a graph of that stream is destroyed, though other graphs use them.
    In a pool of their own, that memory stays mapped, is given to no tensor, and is where they come back.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._pool = tuple(torch.cuda.graph_pool_handle())
        self._primed: set[tuple[int, int]] = set()  # threads and streams
        self._streams: dict[tuple[int, int], torch.cuda.Stream] = {}
        self._sizes: list[int] | None = None  # of those in the pool, when one was last added
        self._bytes_freed = 0  # by the allocator, when the workspaces were last counted
        self.earlier: set[Block] = set()  # that the program's own matrix products created
        _layout.workspace_pools.add(self._pool)

    def _live_sizes(self) -> list[int]:
        blocks = (block for one in torch.cuda.memory_snapshot(self._pool) for block in one["blocks"])
        return [block["requested_size"] for block in blocks if block["state"] == "active_allocated"]

    def _has_lost_one(self, sizes: list[int]) -> bool:
        """A snapshot is slow, so it takes none until the allocator has freed enough bytes for a workspace."""
        now = _layout.counters(self._device)
        if now and 0 <= now.bytes_freed - self._bytes_freed < min(sizes):
            return False
        self._bytes_freed = now.bytes_freed if now else 0
        return len(self._live_sizes()) < len(sizes)

    def prime(self, streams: Iterable[torch.cuda.Stream]) -> None:
        if self._sizes and self._has_lost_one(self._sizes):
            self._primed.clear()
        thread = threading.get_ident()
        self._streams.update(
            ((thread, one.cuda_stream), one) for one in streams if one.device_index == self._device
        )
        for key, stream in self._streams.items():
            if key[0] == thread and key not in self._primed:
                self._primed.add(key)
                self._multiply(stream)
                if self._sizes and _is_capturing_start():
                    self._find_earlier(stream, self._sizes)

    def _multiply(self, stream: torch.cuda.Stream) -> None:
        with torch.inference_mode(False), torch.autocast("cuda", enabled=False), torch.cuda.stream(stream):
            # Newer GPUs multiply 16-bit numbers with kernels that cuBLAS sets up apart from the others.
            for dtype in (torch.float32, torch.bfloat16):
                square, product = torch.empty(2, 16, 16, dtype=dtype, device="cuda")
                # The GPU or the program's settings may forbid these, and then the program cannot use them.
                with _layout.allocating_in(self._device, self._pool), contextlib.suppress(RuntimeError):
                    torch.mm(square, square, out=product)
                    torch.addmm(square[0], square, square, out=product)  # cuBLASLt has its own
        self._sizes = self._live_sizes()
        if not self._sizes:  # this release gives each product a workspace, and keeps none
            torch._C._cuda_releasePool(self._device, self._pool)
            self._pool = tuple(torch.cuda.graph_pool_handle())
            _layout.workspace_pools.add(self._pool)

    def _find_earlier(self, stream: torch.cuda.Stream, sizes: list[int]) -> None:
        """They have the same sizes, and are no tensor's."""
        blocks = Layout().blocks.values()
        found = [one for one in blocks if one.size in sizes and one.stream == stream.cuda_stream]
        if found:
            tensors = (one for one in gc.get_objects() if _paths.view_of(one))
            taken = {one.untyped_storage().data_ptr() for one in tensors}
            self.earlier.update(one for one in found if one.address not in taken)


class _Seeds:
    """The seed and offset of one device's generator, which a graph reads if it draws random numbers."""

    def __init__(self, device: int) -> None:
        self.blocks: list[Block] = []
        self.state = torch.cuda.default_generators[device].graphsafe_get_state()
        # Newer releases give each capture that needs them its own.
        if not _support.shares_seed_blocks():
            return
        before = Layout() if _is_capturing_start() else None
        with torch.cuda.stream(side_stream()):
            self._anchor = _random.anchor(self.state)
        if before is not None:
            self.blocks = Layout().added_since(before)


_workspaces: dict[int, _Workspaces] = {}
_seeds: dict[int, _Seeds] = {}


@functools.cache
def _settle_attention() -> None:
    """On some GPUs, the first choice of an attention kernel changes the order of preference for good."""
    with contextlib.suppress(AttributeError, RuntimeError, TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        query = torch.empty(1, 1, 1, 8, dtype=torch.float32, device="cuda")
        torch._fused_sdp_choice(query, query, query)


class _CudnnHandles(threading.local):
    """PyTorch creates a cuDNN handle for each thread and device, and cuDNN allocates memory for each."""

    def __init__(self) -> None:
        self._considered: set[int] = set()  # devices

    def prime(self, device: int) -> None:
        """Starting cuDNN is slow, so it does nothing unless attention would go to cuDNN, as on an H100."""
        if device in self._considered or not torch.backends.cuda.cudnn_sdp_enabled():
            return
        self._considered.add(device)
        with contextlib.suppress(AttributeError, RuntimeError, TypeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            query = torch.empty(1, 1, 64, 64, dtype=torch.bfloat16, device="cuda")
            if torch._fused_sdp_choice(query, query, query) == SDPBackend.CUDNN_ATTENTION.value:
                # This operator needs the handle too. Unlike attention, it compiles no kernel.
                transform = torch.zeros(1, 2, 3, dtype=torch.float32, device="cuda")
                torch.cudnn_affine_grid_generator(transform, 1, 1, 2, 2)


_cudnn_handles = _CudnnHandles()


def prime(*streams: torch.cuda.Stream) -> None:
    device = torch.cuda.current_device()
    if device not in _workspaces:
        _workspaces[device], _seeds[device] = _Workspaces(device), _Seeds(device)
    _workspaces[device].prime((side_stream(), *streams))
    _settle_attention()
    _cudnn_handles.prime(device)


def seed_blocks() -> list[Block]:
    """Returns those of the default generator, or none if they are not known."""
    seeds = _seeds[torch.cuda.current_device()]
    return seeds.blocks if _random.kinship([seeds.state, _random.default_generator()]) == [0, 0] else []


def own_blocks(layout: Layout) -> list[Block]:
    """Those of all these blocks that are among the tensors. Nothing reads them before writing them."""
    blocks = [block for one in _seeds.values() for block in one.blocks] + _random.live_blocks(layout)
    for one in _workspaces.values():
        one.earlier.intersection_update(layout.blocks.values())
        blocks += one.earlier
    return blocks
