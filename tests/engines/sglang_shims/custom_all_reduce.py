"""Stands in for the C++ and the kernel of SGLang's `CustomAllreduce`, which are in sglang-kernel.

It keeps what a restore depends on: a cursor into a table of pointers on the GPU, inputs that take rows under
capture and are exchanged later as IPC handles, and counters that must stay in step on all ranks.
"""

import ctypes

import torch
import triton
import triton.language as tl
from cuda.bindings import driver

_ROW_BYTES = 64
_ELEMENTS = 1024  # that one step of the kernel adds


@triton.jit
def _meet(signals, rank, RANKS: tl.constexpr):
    """Word r of each rank's signal counts the times that rank r has come here."""
    tl.debug_barrier()
    for peer in tl.static_range(RANKS):
        tl.atomic_add(tl.load(signals + peer).to(tl.pointer_type(tl.int32)) + rank, 1, scope="sys")
    own = tl.load(signals + rank).to(tl.pointer_type(tl.int32))
    count = tl.load(own + rank, volatile=True)
    for peer in tl.static_range(RANKS):
        while tl.load(own + peer, volatile=True) < count:
            pass
    tl.debug_barrier()


@triton.jit(do_not_specialize=["rank", "count"])
def _add(row, signals, output, rank, count, RANKS: tl.constexpr, STEP: tl.constexpr):
    _meet(signals, rank, RANKS)
    for first in range(0, count, STEP):
        at = first + tl.arange(0, STEP)
        total = tl.zeros([STEP], tl.float32)
        for peer in tl.static_range(RANKS):
            total += tl.load(tl.load(row + peer).to(output.dtype) + at, at < count).to(tl.float32)
        tl.store(output + at, total, at < count)
    _meet(signals, rank, RANKS)


def _checked(status, *results):
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return results[0] if results else None


class _AllReduce:
    def __init__(self, signals, table, rank):
        self.signals = torch.tensor(signals, device=table.device)
        self.table, self.rank, self.ranks = (
            table.view(torch.int64).view(-1, _ROW_BYTES // 8),
            rank,
            len(signals),
        )
        self.cursor = 0
        self.rows = {}  # of the buffers that were registered for eager calls
        self.captured = []  # inputs whose rows have not been filled
        self.opened = {}

    def add_row(self, pointers):
        source = torch.tensor(pointers)
        _checked(*driver.cuMemcpyHtoD(self.table[self.cursor].data_ptr(), source.data_ptr(), source.nbytes))
        self.cursor += 1

    def open(self, data):
        if data not in self.opened:
            handle = driver.CUipcMemHandle()
            ctypes.memmove(handle.getPtr(), data, len(data))
            self.opened[data] = int(_checked(*driver.cuIpcOpenMemHandle(handle, 1)))
        return self.opened[data]


_all = []


OPERATORS = (
    *("meta_size", "init_custom_ar", "dispose", "register_buffer", "all_reduce"),
    *("get_graph_buffer_ipc_meta", "register_graph_buffers"),
)


def meta_size():
    return 256


def init_custom_ar(signals, table, rank, _has_nvlink):
    from sglang.srt.distributed.parallel_state import get_world_group

    _checked(*driver.cuMemsetD8(signals[rank], 0, meta_size()))
    _all.append(_AllReduce(signals, table, rank))
    torch.cuda.synchronize()
    get_world_group().barrier()
    return len(_all)


def dispose(_number):
    pass


def register_buffer(number, pointers):
    own = _all[number - 1]
    own.rows[pointers[own.rank]] = own.cursor
    own.add_row(pointers)


def all_reduce(number, tensor, output, staging, _staging_bytes):
    own = _all[number - 1]
    if staging:
        stream = torch.cuda.current_stream().cuda_stream
        _checked(*driver.cuMemcpyAsync(staging, tensor.data_ptr(), tensor.nbytes, stream))
    source = staging or tensor.data_ptr()
    if torch.cuda.is_current_stream_capturing():
        row = own.cursor + len(own.captured)
        own.captured.append(source)
    else:
        row = own.rows[source]
    _add[1,](own.table[row], own.signals, output, own.rank, tensor.numel(), own.ranks, _ELEMENTS, num_warps=1)


def get_graph_buffer_ipc_meta(number):
    start = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
    handles, offsets = [], []
    for pointer in _all[number - 1].captured:
        base = int(_checked(*driver.cuPointerGetAttribute(start, pointer)))
        handle = _checked(*driver.cuIpcGetMemHandle(base))
        handles.append(ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE))
        offsets.append(pointer - base)
    return handles, offsets


def register_graph_buffers(number, handles, offsets):
    own = _all[number - 1]
    for index, pointer in enumerate(own.captured):
        own.add_row(
            [
                pointer if rank == own.rank else own.open(handles[rank][index]) + offsets[rank][index]
                for rank in range(own.ranks)
            ]
        )
    own.captured.clear()
