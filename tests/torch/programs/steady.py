"""Makes a graph's input after garbage and an import. VARIANT decides what those would leave on the GPU."""

import contextlib
import gc
import json
import os

import torch

import medusa_cuda.torch as medusa

gc.freeze()  # which makes the collections around each stage quick
VARIANT = os.environ["VARIANT"]
gc.set_threshold(1 if "eager collector" in VARIANT else 1 << 30, 1, 1)

if "imported earlier" in VARIANT:
    import steady_constants

first = torch.zeros(8, device="cuda")
with medusa.steady() if os.environ["STEADY"] else contextlib.nullcontext():
    cycle = [torch.zeros(8, device="cuda")]
    cycle.append(cycle)
    del cycle
    filler = [[[]] for _ in range(100_000)]
    with torch.device("cuda"):
        import steady_constants
    x = torch.ones(8, device="cuda")
    del filler
assert gc.isenabled()
assert steady_constants.TABLE.is_cuda != ("imported earlier" in VARIANT)
gc.set_threshold(1 << 30)
before = torch.zeros(4096 if VARIANT == "unused moves" else 0, device="cuda")
unused = torch.zeros(2048, device="cuda")
medusa.track(x=x, unused=unused)
graph = medusa.graph("double", lambda: x * 2)
medusa.ready()
graph.replay()
print("result", json.dumps({"sum": graph.outputs.sum().item()}))
