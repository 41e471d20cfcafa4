"""vLLM's custom all-reduce.

Each captured call takes the next row of a table on the GPU, which is to hold every rank's address of its
input. vLLM fills all the rows when its capture ends. Here each stage fills its own, so that it is saved with
them and with the peers' memory that they point at, and any stage can be the first that runs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm import _custom_ops as ops
from vllm.distributed import get_tp_group

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines.patching import wrapped


def _communicator() -> Any:
    found = getattr(get_tp_group().device_communicator, "ca_comm", None)
    return None if found is None or found.disabled else found


def _set_up(communicator: Any) -> dict[str, object] | None:
    """It follows the node's links. It chooses kernels, and multicast takes rows of the table."""
    if communicator is None:
        return None
    return {
        "largest": communicator.max_size,
        "fully connected": communicator.fully_connected,
        "multicast": bool(getattr(communicator, "mnnvl_multicast_ptr", 0)),
    }


@contextlib.contextmanager
def unregistered() -> Iterator[None]:
    """For graphs that are never launched: they take no rows, and open no peer's memory."""
    communicator = _communicator()
    with contextlib.ExitStack() as stack:
        if communicator is not None:
            stack.enter_context(
                wrapped(communicator, "_all_reduce_chunk", lambda _, inp, out, *__: out.copy_(inp))
            )
        yield


class Table:
    def __init__(self) -> None:
        self._communicator = own = _communicator()
        self._skipped_rows = 0
        medusa.configure(all_reduce=_set_up(own))
        if own is not None:
            # Its counters need only agree among the ranks, which all skip the same calls.
            api.mark_scratch(own.meta_ptrs[own.rank], ops.meta_size() + own.max_size)
            api.mark_scratch(own.buffer_ptrs[own.rank], own.max_size)
            api.name_buffer("all-reduce table", own.rank_data.data_ptr(), own.rank_data.nbytes)

    def register(self) -> int:
        """Fills the rows that have been taken, and returns how many. It is collective."""
        if self._communicator is None:
            return 0
        rows = len(ops.get_graph_buffer_ipc_meta(self._communicator._ptr)[1])
        self._communicator.register_graph_buffers()
        return rows

    def skip(self, rows: int) -> None:
        """A restored stage has filled these."""
        self._skipped_rows += rows

    def catch_up(self) -> None:
        """Moves the cursor past the restored rows. Only writing a row does that, so they are put back."""
        if self._skipped_rows == 0:
            return
        own = self._communicator
        rows = own.rank_data.clone()
        torch.cuda.synchronize()
        for _ in range(self._skipped_rows):
            ops.register_buffer(own._ptr, [0] * own.world_size)
        torch.cuda.synchronize()
        own.rank_data.copy_(rows)
        torch.cuda.synchronize()
        self._skipped_rows = 0
