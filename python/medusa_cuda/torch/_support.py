"""Whether this PyTorch has what the package relies on. Much of that is private, and may go in any release."""

import functools
import operator

import torch

_SEAMS = (
    "Generator.get_offset",
    "Generator.graphsafe_get_state",
    "Generator.set_offset",
    "_C.DisableTorchFunction",
    "_C.DisableTorchFunctionSubclass",
    "_C._construct_storage_from_data_pointer",
    "_C._cuda_beginAllocateCurrentThreadToPool",
    "_C._cuda_endAllocateToPool",
    "_C._cuda_getCurrentRawStream",
    "_C._cuda_releasePool",
    "_C._storage_Use_Count",
    "_neg_view",
    "cuda.CUDAGraph.instantiate",
    "cuda.CUDAGraph.raw_cuda_graph",
    "cuda.get_allocator_backend",
)
_DISTRIBUTED_SEAMS = (
    "distributed.distributed_c10d._get_default_store",
    "distributed.distributed_c10d._update_default_pg",
)
_SEGMENT_FIELDS = {"address", "blocks", "device", "is_expandable", "segment_pool_id", "stream", "total_size"}
_BLOCK_FIELDS = {"requested_size", "size", "state"}


@functools.cache
def missing_seam() -> str | None:
    """It does not touch the GPU."""
    for seam in _SEAMS + (_DISTRIBUTED_SEAMS if torch.distributed.is_available() else ()):
        try:
            operator.attrgetter(seam)(torch)
        except AttributeError:
            return f"PyTorch {torch.__version__} has no torch.{seam}"
    return None


@functools.cache
def shares_seed_blocks() -> bool:
    """Whether graphs are registered with generators, and share their seed blocks. See `_random`."""
    return bool(torch.__version__ < "2.13") and hasattr(torch.cuda.CUDAGraph, "register_generator_state")


@functools.cache
def obstacle() -> str | None:
    """Why no stage can be saved or restored. It initialises CUDA."""
    if (reason := missing_seam()) is not None:
        return reason
    if torch.cuda.get_allocator_backend() != "native":
        return "PyTorch's allocator is not the native one, so its tensors cannot be checked"
    held = torch.empty(1, device="cuda")  # so that there is a block to look at
    try:
        torch.cuda.memory_snapshot(torch.cuda.graph_pool_handle())
        segment = torch.cuda.memory_snapshot()[0]
        missing = (_SEGMENT_FIELDS - segment.keys()) or (_BLOCK_FIELDS - segment["blocks"][0].keys())
    except Exception as error:
        return f"the memory of PyTorch {torch.__version__} cannot be listed: {error!r}"
    del held
    return f"the memory snapshots of PyTorch {torch.__version__} have no {min(missing)}" if missing else None
