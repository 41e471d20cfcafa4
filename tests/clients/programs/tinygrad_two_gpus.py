"""Multiplies matrices that are sharded over two GPUs. One graph holds both GPUs' kernels and copies."""

import numpy as np
from tinygrad import Device, Tensor, TinyJit

GPUS = ("CUDA:0", "CUDA:1")
random = np.random.default_rng(1)
# Small whole numbers make every sum exact.
first, second = (random.integers(-3, 4, size=(32, 32)).astype(np.float32) for _ in range(2))


def on_both(values, axis=None):
    # tinygrad orders neither a graph nor a reused buffer after the other GPU's earlier work.
    sharded = Tensor(values).shard(GPUS, axis).realize()
    for name in GPUS:
        Device[name].synchronize()
    return sharded


by_column, by_row = on_both(first, axis=1), on_both(second, axis=0)


@TinyJit
def forward(batch):
    return ((batch @ by_column).relu() @ by_row).to(GPUS[1]).realize()


for _ in range(5):
    batch = random.integers(-3, 4, size=(4, 32)).astype(np.float32)
    product = forward(on_both(batch)).numpy()
    np.testing.assert_array_equal(product, np.maximum(batch @ first, 0) @ second)
    print("result", product.tolist())
