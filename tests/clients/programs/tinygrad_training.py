"""Trains a small network with a graph, which gets a newly copied batch at each step."""

import numpy as np
from tinygrad import Context, Tensor, TinyJit, nn

random = np.random.default_rng(1)
start = [random.normal(size=shape).astype(np.float32) / 4 for shape in [(64, 32), (32, 4)]]
weights = [Tensor(values).realize() for values in start]
optimizer = nn.optim.SGD(weights, lr=0.05)


@TinyJit
def step(batch, target):
    optimizer.zero_grad()
    loss = ((batch @ weights[0]).relu() @ weights[1] - target).square().mean().backward()
    return loss.realize(*optimizer.schedule_step())


def step_on_host(batch, target):
    hidden = np.maximum(batch @ start[0], 0)
    error = hidden @ start[1] - target
    slope = 2 * error / error.size
    start[0] -= 0.05 * batch.T @ (slope @ start[1].T * (hidden > 0))
    start[1] -= 0.05 * hidden.T @ slope
    return np.mean(error**2)


with Context(TRAINING=1):
    for _ in range(6):
        batch, target = (random.normal(size=(16, width)).astype(np.float32) for width in (64, 4))
        loss = step(Tensor(batch), Tensor(target)).item()
        np.testing.assert_allclose(loss, step_on_host(batch, target), rtol=1e-4)
        print("result loss", loss.hex())
