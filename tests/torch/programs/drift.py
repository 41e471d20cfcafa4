"""Two stages, and the ways in which a later start can differ. It checks its graphs against eager runs."""

import json
import os
import sys

import torch

import medusa_cuda.torch as medusa

sys.path.insert(0, os.environ["MODEL_FOLDER"])
from edited_model import Model

variant = os.environ["VARIANT"]
torch.set_grad_enabled(False)
kept = []


def filled(number, size=16):
    return torch.full((size,), float(number), device="cuda")


def extra(name, size):
    if variant == name:
        kept.append(filled(-1, size))


class Hidden:
    """Gives out a tensor that no path leads to."""

    tensor = None


def step():
    return (model(x) * a.sum() - b.sum()) * left.sum() - right.sum() + Hidden.tensor.sum()


def one_then_other(name, first, second, size):
    if variant == name:
        other = filled(second, size)
        return filled(first, size), other
    return filled(first, size), filled(second, size)


if variant.startswith("configured"):
    medusa.configure(width=32 if variant == "configured otherwise" else 16)
if variant == "tf32":
    torch.set_float32_matmul_precision("high")
model = Model(scale=3.0 if variant == "attribute" else 2.0).cuda()
a, b = one_then_other("tracked swapped", 1, 2, 20)
medusa.track(model, a, b)
left, right = one_then_other("untracked swapped", 3, 4, 24)
extra("shifted", 100)
x = filled(5)
x = x.view(1, 16) if variant == "reshaped" else x
extra("hidden shifted by its twin", 28)
extra("hidden shifted", 100)
Hidden.tensor = filled(6, 28)
extra("unrelated", 200)
if variant == "garbage":
    cycle = [filled(0, 28)]
    cycle.append(cycle)
    del cycle

pool = torch.cuda.graph_pool_handle()
first = medusa.graph("first", lambda: model.bias * 2, pool=pool)
outputs = first.outputs
if variant != "output kept":
    first.outputs = outputs = None
second = medusa.graph("second", step, pool=pool)
third = medusa.graph("third", lambda: x * 7, pool=pool)
for number in (1, 2):
    x.fill_(number)
    first.replay()
    second.replay()
    assert torch.equal(second.outputs, step())
    assert outputs is None or torch.equal(outputs, model.bias * 2)
    third.replay()
    assert torch.equal(third.outputs, x * 7)
print("result", json.dumps({"restored": [one.restored for one in (first, second, third)]}))
