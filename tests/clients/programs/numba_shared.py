"""What the Numba programs share."""

import numpy as np
from cuda.bindings import driver
from numba import cuda

THREADS = 64
RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
WEIGHTS = np.array([3, 5, 7, 11], dtype=np.int64)

# The emulator runs the PTX that these options leave in the machine code.
kernel = cuda.jit(lineinfo=True, lto=False)


@kernel
def mix(out, source, offset):
    at = cuda.grid(1)
    if at < out.size:
        out[at] = source[at] * cuda.const.array_like(WEIGHTS)[at % 4] + offset


@kernel
def add_up(total, source):
    partial = cuda.shared.array(THREADS, np.int64)
    thread = cuda.threadIdx.x
    partial[thread] = source[cuda.grid(1)]
    half = THREADS // 2
    while half > 0:
        cuda.syncthreads()
        if thread < half:
            partial[thread] += partial[thread + half]
        half //= 2
    if thread == 0:
        cuda.atomic.add(total, 0, partial[0])


def mix_on_host(source, offset):
    return source * np.resize(WEIGHTS, source.size) + offset


def call(function, *arguments):
    status, *results = function(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return results[0] if results else None


def end_with_a_graph():
    """Under `medusa run`, Medusa serves a program's allocations only until its last graph."""
    stream = cuda.stream()
    source, copy = cuda.to_device(WEIGHTS), cuda.device_array_like(WEIGHTS)
    call(driver.cuStreamBeginCapture, stream.handle, RELAXED)
    copy.copy_to_device(source, stream=stream)
    graph = call(driver.cuGraphInstantiate, call(driver.cuStreamEndCapture, stream.handle), 0)
    cuda.synchronize()
    call(driver.cuGraphLaunch, graph, stream.handle)
    stream.synchronize()
    np.testing.assert_array_equal(copy.copy_to_host(), WEIGHTS)
