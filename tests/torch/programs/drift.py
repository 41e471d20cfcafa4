"""Three stages, and the ways in which a later start can differ. It checks its graphs against eager runs."""

import functools
import importlib.util
import json
import os
import sys

import torch

if os.environ["VARIANT"] == "no seam":
    del torch.distributed.distributed_c10d._update_default_pg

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


@functools.cache
def prefer_cudnn():
    """What newer releases do on Hopper, when they first choose an attention kernel."""
    torch._C._set_sdp_priority_order([3, 1, 2, 0, 4])


def load(name):
    spec = importlib.util.spec_from_file_location(name, f"{os.environ['MODEL_FOLDER']}/apart/{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def step():
    global calls
    calls += 1
    torch._fused_sdp_choice(x, x, x)
    mixed = (model(x) * a.sum() - b.sum()) * left.sum() - right.sum() + Hidden.tensor.sum()
    return head(mixed) * gain + tied[0].sum() + listed.OFFSET


def one_then_other(name, first, second, size):
    if variant == name:
        other = filled(second, size)
        return filled(first, size), other
    return filled(first, size), filled(second, size)


torch._fused_sdp_choice = lambda *_: prefer_cudnn()
if variant.startswith("configured"):
    medusa.configure({"width": 32 if variant == "configured otherwise" else 16}, {"width": 16})
if variant == "tf32":
    torch.set_float32_matmul_precision("high")
model = Model(scale=3.0 if variant == "attribute" else 2.0).cuda()
model.activation = torch.nn.GELU("tanh" if variant == "word" else "none")
model.pooling = torch.nn.MaxPool2d((2, 3 if variant == "tuple" else 2))
head = load("edited_unlisted").Head()
listed = sys.modules["edited_listed"] = load("edited_listed")
calls, gain = 0, 3 if variant == "number" else 2
a, b = one_then_other("tracked swapped", 1, 2, 20)
medusa.track(model, a.detach(), b, head)
left, right = one_then_other("untracked swapped", 3, 4, 24)
tied = [right if variant == "untied" else left]
extra("shifted", 100)
x = filled(5)
x = x.view(1, 16) if variant == "reshaped" else x
extra("hidden shifted by its twin", 28)
extra("hidden shifted", 100)
Hidden.tensor = filled(6, 28)
extra("unrelated", 200)
if variant == "unrelated":
    step()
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
factor = 8 if variant == "default" else 7
third = medusa.graph("third", lambda n=factor: x * n, pool=pool)
for number in (1, 2):
    x.fill_(number)
    first.replay()
    second.replay()
    assert torch.equal(second.outputs, step())
    assert outputs is None or torch.equal(outputs, model.bias * 2)
    third.replay()
    assert torch.equal(third.outputs, x * factor)
print("result", json.dumps({"restored": [one.restored for one in (first, second, third)]}))
