"""Stages that cannot be skipped, each followed by one that can. All share a pool."""

import gc
import json

import torch

import medusa_cuda.torch as medusa

gc.freeze()  # which makes the collections around each stage quick
torch.manual_seed(3)
torch.set_grad_enabled(False)


class Lazy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = self.last = self.staging = self.late = None
        self.table = torch.zeros(8, device="cuda")
        self.count = torch.zeros(8, device="cuda")
        self.history = torch.zeros(8, device="cuda")
        self.is_filled = False
        self.replaced = torch.zeros(8, device="cuda")
        self.dropped = torch.zeros(9, device="cuda")

    def forward(self, x):
        if self.offset is None:
            self.offset = torch.zeros(8, device="cuda")
        return x + self.offset

    def fill_in(self):
        if not self.is_filled:
            self.table.add_(7)
            self.is_filled = True
        return x * self.table

    def keep(self):
        self.last = x * 2
        return self.last

    def keep_under_capture(self):
        self.late = x * 5
        return self.late[:4]

    def pin(self):
        if self.staging is None:
            self.staging = torch.ones(8).pin_memory()
        return x + self.staging.cuda(non_blocking=True)

    def replace(self):
        self.replaced = None
        self.replaced = torch.ones(8, device="cuda")

    def remember(self):
        with torch.enable_grad():
            self.history.copy_((x * weight).exp())
        return x + 1

    def drop(self):
        self.dropped = None


def local_class():
    class Local:
        value = None

    result = Local()
    result.value = x * 3
    return result


def fails():
    raise KeyError("from the callable")


model = Lazy()
x = torch.ones(8, device="cuda")
weight = torch.ones(8, device="cuda", requires_grad=True)
host = torch.zeros(8).pin_memory()
own_generator = torch.Generator(device="cuda").manual_seed(4)
medusa.track(model)
pool = torch.cuda.graph_pool_handle()
graphs = {}


def add(name, function, **options):
    graphs[name] = medusa.graph(name, function, pool=pool, **options)
    graphs[f"after {name}"] = medusa.graph(f"after {name}", lambda: (x + 1) * len(name), pool=pool)


add("plain", lambda: x * 4)
medusa.graph("counts", lambda: model.count.add_(1))
add("lazy", lambda: model(x))
add("lazy again", lambda: model(x) * 2)
add("fills in", model.fill_in)
add("kept", model.keep)
add("kept under capture", model.keep_under_capture, warmup=0)
add("reads the last", lambda: graphs["kept under capture"].outputs + 1, warmup=0)
add("random", lambda: x + torch.rand(8, device="cuda"))
add("random, no warm-up", lambda: torch.nn.functional.dropout(x, 0.5), warmup=0)
add("pinned", model.pin)
add("pinned view", lambda: host.copy_(x * 2, non_blocking=True)[:4])
add("autograd", model.remember)
add("local class", local_class)
medusa.value("replaces", model.replace)
medusa.value("writes", lambda: model.table.mul_(2).numel())
medusa.value("frees", model.drop)
medusa.value("CPU random", lambda: torch.rand(1).item())
medusa.value("own generator", lambda: torch.rand(1, device="cuda", generator=own_generator).item())
medusa.value("seeds", lambda: torch.cuda.manual_seed(9))
medusa.value("setting", lambda: torch.backends.cuda.enable_flash_sdp(False))
try:
    medusa.graph("fails", fails)
except KeyError:
    add("nested", lambda: x * medusa.value("inner", lambda: 11))

shown = []
for number in (2.0, 3.0):
    x.fill_(number)
    model(x)
    model.offset.add_(10)  # eager code and the graphs share it
    for name, graph in graphs.items():
        if name == "reads the last":
            graphs["kept under capture"].replay()
        graph.replay()
        torch.cuda.synchronize()
        shown.append([name, getattr(graph.outputs, "value", graph.outputs).tolist()])

# A restored graph outlives the captured one whose pool it shares.
both = [medusa.graph("goes", lambda: x + torch.rand(1).item())]
both.append(medusa.graph("stays", lambda: x * 6 + 1, pool=both[0].pool()))
del both[0]
torch.cuda.empty_cache()
both[0].replay()
shown += [
    both[0].outputs.tolist(),
    torch.rand(2).tolist(),
    torch.rand(2, device="cuda").tolist(),
    model.replaced.tolist(),
    model.count.tolist(),  # which only warm-ups have advanced
]
print("result", json.dumps({"shown": shown}))
