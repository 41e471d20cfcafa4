"""Graphs that draw random numbers, among eager draws. It prints every number, for comparing two starts."""

import gc
import json
import os
import types

import torch

import medusa_cuda.torch as medusa

gc.freeze()  # which makes the collections around each stage quick
VARIANT = os.environ["VARIANT"]
torch.set_grad_enabled(False)
if VARIANT != "unseeded":
    torch.manual_seed(11 if VARIANT == "other seed" else 3)
x, level = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
own, swapped = (torch.Generator(device="cuda").manual_seed(seed) for seed in (4, 2**64 - 5))
default = torch.cuda.default_generators[0]
hidden = types.ModuleType("hidden")
hidden.generator = torch.Generator(device="cuda").manual_seed(6)
pool = torch.cuda.graph_pool_handle()
graphs, shown = {}, []


def rand(generator=None):
    return torch.rand(4, device="cuda", generator=generator)


def add(name, function, **options):
    graph = medusa.graph(name, function, pool=pool, **options)
    graphs[name] = graph, graph.outputs
    if name == "own":  # before the background thread has built it
        graph.replay()
        shown.append(graph.outputs.tolist())
    shown.append(["after", name, rand().tolist(), rand(own).tolist()])


def captured(function, *generators, pool=pool):
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph, pool=pool):
        return graph, function()


def with_swapped_state():
    state = default.graphsafe_get_state()
    default.graphsafe_set_state(swapped)
    drawn = rand()
    default.graphsafe_set_state(state)
    return drawn + rand()


def several():
    return {
        "swaps": captured(with_swapped_state, swapped),
        "draws nothing": captured(lambda: x * 2, swapped),
        "draws twice": captured(lambda: rand(swapped) + rand(swapped), swapped),
    }


def replay_all():
    for name, (graph, output) in graphs.items():
        for _ in range(2):
            graph.replay()
            shown.append([name, output.tolist()])
        shown.append(["eager", *(rand(one).tolist() for one in (None, own, swapped))])


if VARIANT == "graph before":
    graphs["before"] = captured(rand, own, pool=None)
add("default", lambda: x + rand(), warmup=3 if VARIANT == "more warm-ups" else 2)
add("no warm-up", lambda: rand() * rand(), warmup=0)
add("own", lambda: rand(own) + rand(), generators=[own])
add("own again", lambda: rand(own), generators=[own])
add("plain", lambda: x * 3)
graphs |= medusa.stage("several", several, warm_up=lambda: rand(swapped), pool=pool)
add("walks", lambda: level.add_(rand()) * 1)
if VARIANT != "none captured":
    add("hidden", lambda: rand(hidden.generator), generators=[hidden.generator])
medusa.ready()

shown.append(level.tolist())
replay_all()
if VARIANT != "none captured":  # this graph shares the generator's seed with the restored ones
    graphs["later"] = captured(lambda: rand(own), own, pool=None)
del graphs["own"]
torch.cuda.synchronize()  # a capture fills the seed on its own stream, which would race with the replays
torch.manual_seed(2**63 + 1)
own.manual_seed(8).set_offset(400)
with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
    replay_all()
print("result", json.dumps({"shown": shown}))
