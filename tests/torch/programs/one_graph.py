"""One graph, replayed with two inputs."""

import gc
import json

import torch

import medusa_cuda.torch as medusa

gc.freeze()  # which makes the collections around each stage quick
x = torch.zeros(8, device="cuda")
graph = medusa.graph("step", lambda: x * 3 + 1)
shown = []
for value in (2, 5):
    x.fill_(value)
    graph.replay()
    shown.append(graph.outputs[0].item())
print("result", json.dumps({"shown": shown, "restored": graph.restored, "gpu": torch.cuda.get_device_name()}))
