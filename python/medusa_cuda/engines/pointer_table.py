"""The table of pointers of the custom all-reduce that vLLM and SGLang both have.

Each captured call takes the next row of a table on the GPU, which is to hold every rank's address of its
input. The engines fill all the rows when their capture ends. Here each stage fills its own, so that it is
saved with them and with the peers' memory that they point at, and any stage can be the first that runs.
"""

from typing import Any

import torch

from medusa_cuda import api


class Table:
    """`communicator` is the engine's `CustomAllreduce`, or None. `operators` has its C++ calls."""

    def __init__(self, communicator: Any, operators: Any, name: str = "all-reduce table") -> None:
        self._communicator = own = communicator
        self._operators = operators
        self._skipped_rows = 0
        if own is not None:
            # The all-reduce's counters need only agree among the ranks, which all skip the same calls.
            api.mark_scratch(own.meta_ptrs[own.rank], operators.meta_size() + own.max_size)
            api.mark_scratch(own.buffer_ptrs[own.rank], own.max_size)
            api.name_buffer(name, own.rank_data.data_ptr(), own.rank_data.nbytes)

    def register(self) -> int:
        """Fills the rows that have been taken, and returns how many. It is collective."""
        if self._communicator is None:
            return 0
        rows = len(self._operators.get_graph_buffer_ipc_meta(self._communicator._ptr)[1])
        self._communicator.register_graph_buffers()
        return rows

    def skip(self, rows: int) -> None:
        """Notes that a restored stage has filled this many rows."""
        self._skipped_rows += rows

    def catch_up(self) -> None:
        """Moves the cursor past the restored rows. Only writing a row moves it, so the table is
        copied first and put back afterwards."""
        if self._skipped_rows == 0:
            return
        own = self._communicator
        rows = own.rank_data.clone()
        torch.cuda.synchronize()
        for _ in range(self._skipped_rows):
            self._operators.register_buffer(own._ptr, [0] * own.world_size)
        torch.cuda.synchronize()
        own.rank_data.copy_(rows)
        torch.cuda.synchronize()
        self._skipped_rows = 0
