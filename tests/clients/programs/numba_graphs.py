"""Captures Numba's work on two streams, with the driver's calls and with cuda.core, and updates it."""

from functools import partial

import numpy as np
from cuda.bindings import driver
from cuda.core import Device
from cuda.core.graph import GraphBuilder
from numba import cuda
from numba_shared import RELAXED, THREADS, add_up, call, mix, mix_on_host

BLOCKS = 4
SIZE = BLOCKS * THREADS

given, returned = cuda.pinned_array(SIZE, np.int64), cuda.pinned_array(SIZE, np.int64)
source, between = cuda.device_array(SIZE, np.int64), cuda.device_array(SIZE, np.int64)
total = cuda.to_device(np.zeros(1, np.int64))
device = Device()
device.set_current()
stream = device.create_stream()


def submit(offset, first, fork):
    source.copy_to_device(given, stream=first)
    second = fork()
    mix[BLOCKS, THREADS, first](between, source, offset)
    between.copy_to_host(returned, stream=first)
    add_up[BLOCKS, THREADS, second](total, source)


def check(offset, launch):
    before = total.copy_to_host()[0]
    given[:] = np.arange(SIZE) * offset
    launch()
    stream.sync()
    np.testing.assert_array_equal(returned, mix_on_host(given, offset))
    assert total.copy_to_host()[0] == before + given.sum()
    print("result", offset, returned.tolist(), before)


def follow(waiter, awaited):
    event = cuda.event(timing=False)
    event.record(awaited)
    event.wait(waiter)
    return waiter


def capture_with_driver(offset):
    first, second = cuda.external_stream(int(stream.handle)), cuda.stream()
    call(driver.cuStreamBeginCapture, stream.handle, RELAXED)
    submit(offset, first, lambda: follow(second, first))
    follow(first, second)
    return call(driver.cuStreamEndCapture, stream.handle)


def capture_with_builder(offset):
    branches = [device.create_graph_builder().begin_building()]

    def fork():
        branches[:] = branches[0].split(2)
        return cuda.external_stream(int(branches[1].stream.handle))

    submit(offset, cuda.external_stream(int(branches[0].stream.handle)), fork)
    return GraphBuilder.join(*branches).end_building()


graphs = {offset: call(driver.cuGraphInstantiate, capture_with_driver(offset), 0) for offset in (1, 2)}
for offset, graph in graphs.items():
    check(offset, partial(call, driver.cuGraphLaunch, graph, stream.handle))
call(driver.cuGraphExecUpdate, graphs[1], capture_with_driver(3))
check(3, partial(call, driver.cuGraphLaunch, graphs[1], stream.handle))

built = capture_with_builder(4).complete()
check(4, partial(built.launch, stream))
built.update(capture_with_builder(5))
check(5, partial(built.launch, stream))
