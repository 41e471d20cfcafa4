"""Stages whose random numbers depend on something that is the same in all of capture's starts."""

import gc
import json
import os

import torch

import medusa_cuda.torch as medusa

gc.freeze()  # which makes the collections around each stage quick
VARIANT = os.environ["VARIANT"]
torch.set_grad_enabled(False)
torch.manual_seed(7 if VARIANT == "other seed" else 0)
level = torch.zeros(4, device="cuda")
chosen = torch.Generator("cuda").manual_seed(9) if VARIANT == "own" else torch.cuda.default_generators[0]


def rand(generator=None):
    return torch.rand(4, device="cuda", generator=generator)


def double():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, level * 2


medusa.value("seeds", lambda: torch.manual_seed(torch.cuda.initial_seed()) and None)
drawing = medusa.graph("chosen", lambda: rand(chosen), generators=[chosen])
graph, doubled = medusa.stage("leaves", double, warm_up=lambda: level.copy_(rand()))
medusa.ready()
drawing.replay()
graph.replay()
print("result", json.dumps({"shown": [drawing.outputs.tolist(), doubled.tolist(), rand().tolist()]}))
