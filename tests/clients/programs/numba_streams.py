"""Passes numbers through each kind of memory that Numba has, on two streams, and to another process."""

import multiprocessing

import numpy as np
from numba import cuda
from numba_shared import THREADS, add_up, end_with_a_graph, mix, mix_on_host

BLOCKS = 4
SIZE = BLOCKS * THREADS


def show(name, found, expected):
    np.testing.assert_array_equal(found, expected)
    print("result", name, np.asarray(found).tolist(), flush=True)


def negate_in_other_process(handle):
    with handle as opened:
        opened.copy_to_device(-opened.copy_to_host())
        cuda.synchronize()


def main():
    numbers = np.arange(SIZE, dtype=np.int64)
    mixed = mix_on_host(numbers, 1)
    first, second = cuda.stream(), cuda.stream()

    pinned = cuda.pinned_array(SIZE, np.int64)
    pinned[:] = numbers
    source = cuda.to_device(pinned, stream=first)
    between = cuda.device_array(SIZE, np.int64, stream=first)
    mix[BLOCKS, THREADS, first](between, source, 1)
    written = cuda.event()
    written.record(first)
    written.wait(second)
    total = cuda.to_device(np.zeros(1, np.int64), stream=second)
    add_up[BLOCKS, THREADS, second](total, between)
    between.copy_to_host(pinned, stream=second)
    second.synchronize()
    show("pinned", pinned, mixed)
    show("total", total.copy_to_host(), [mixed.sum()])

    for name, array in [("mapped", cuda.mapped_array), ("managed", cuda.managed_array)]:
        out = array(SIZE, np.int64)
        mix[BLOCKS, THREADS, first](out, between, 2)
        first.synchronize()
        show(name, out, mix_on_host(mixed, 2))

    registered = np.zeros(SIZE, np.int64)
    with cuda.mapped(registered) as out:
        mix[BLOCKS, THREADS, second](out, source, 3)
        second.synchronize()
    show("registered", registered, mix_on_host(numbers, 3))

    source[: SIZE // 2].copy_to_device(between[SIZE // 2 :], stream=first)
    first.synchronize()
    show("slice", source.copy_to_host(), np.concatenate([mixed[SIZE // 2 :], numbers[SIZE // 2 :]]))

    child = multiprocessing.get_context("spawn").Process(
        target=negate_in_other_process, args=[between[THREADS:].get_ipc_handle()]
    )
    child.start()
    child.join()
    show("shared", between.copy_to_host(), np.concatenate([mixed[:THREADS], -mixed[THREADS:]]))

    end_with_a_graph()
    cuda.close()


if __name__ == "__main__":
    main()
