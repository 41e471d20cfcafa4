"""Stages that all restore. It prints what they compute, and which callables ran."""

import collections
import concurrent.futures
import dataclasses
import gc
import json
import threading

import torch

import medusa_cuda.torch as medusa

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.complex64),
]
Pair = collections.namedtuple("Pair", "low high")
called = []


@dataclasses.dataclass
class Step:
    hidden: torch.Tensor
    state: object


class State:
    def __init__(self):
        self.total = torch.zeros(4, device="cuda")


def show(thing):
    if isinstance(thing, torch.Tensor):
        values = thing.cpu().resolve_conj().resolve_neg()
        values = torch.view_as_real(values) if values.is_complex() else values.double()
        return [
            str(thing.dtype),
            thing.device.type,
            thing.shape,
            thing.stride(),
            thing.storage_offset(),
            values.tolist(),
        ]
    if isinstance(thing, dict):
        return {key: show(item) for key, item in thing.items()}
    if isinstance(thing, (list, tuple)):
        return [type(thing).__name__, *map(show, thing)]
    return show(vars(thing)) if isinstance(thing, (Step, State)) else thing


def noting(name, function):
    def call():
        called.append(name)
        return function()

    return call


def graph(name, function, **options):
    return medusa.graph(name, noting(name, function), **options)


def profile():
    noise = torch.randn(300_000, device="cuda")
    return {"blocks": (noise.numel() // 1000, None), "ratio": 0.5}


def own_pool():
    """As torch.compile does, it makes a graph and then asks the allocator about that graph's pool."""
    handle, made = torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(made, pool=handle):
        x.neg()
    return len(torch.cuda.memory_snapshot(handle))


def nested():
    y = model(x)
    return {
        "list": [y, (y.sum(), None, 3, "text")],
        "again": y,
        "pair": Pair(*y.aminmax()),
        "max": y.max(dim=1),
    }


def views():
    y = x * 2
    wide = y.to(torch.complex64) * 1j
    return (
        y.t(),
        y[1:, ::2],
        y[0].expand(3, 8),
        y[:0],
        y.view(torch.int32),
        wide.conj(),
        wide.conj().imag,
        x,
        x[2:],
    )


def nothing():
    x.neg()


def piecewise():
    """As an engine's own code captures: two graphs, of which the second reads the first's output."""
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first, pool=pool):
        middle = model(x) + 1
    with torch.cuda.graph(second, pool=pool):
        out = middle * middle
    return [first, second], out


gc.freeze()  # which makes the collections around each stage quick
torch.manual_seed(1)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8)).cuda()
x = torch.ones(4, 8, device="cuda")
pinned = torch.ones(4, 8).pin_memory()
state = State()
medusa.track(model)
medusa.scratch(state)
pool = torch.cuda.graph_pool_handle()
shown = {"value": medusa.value("profile", noting("profile", profile))}
shown["own pool"] = medusa.value("own pool", noting("own pool", own_pool))
shown["random after the value"] = show(torch.rand(3, device="cuda"))

graphs = {"with grad": graph("with grad", lambda: model(x))}
with torch.inference_mode():
    graphs["inference"] = graph("inference", lambda: model(x), warmup=0)
torch.set_grad_enabled(False)
if not graphs["inference"].restored:
    torch._C._cuda_clearCublasWorkspaces()  # as newer releases do when they destroy a graph
graphs["nested"] = graph("nested", nested)
graphs["views"] = graph("views", views)
graphs["dtypes"] = graph("dtypes", lambda: [x.to(dtype) for dtype in DTYPES])
graphs["pinned"] = graph("pinned", lambda: pinned.cuda(non_blocking=True) + x)
graphs["objects"] = graph("objects", lambda: Step(model(x), state))
graphs["in place"] = graph("in place", lambda: state.total.add_(x[0, 4:]))
state.total.zero_()
graphs["nothing"] = graph("nothing", nothing)
graphs["same name"] = graph("nothing", lambda: x - 1)
for size in (4, 2, 1):
    graphs[f"shared {size}"] = graph(f"shared {size}", lambda n=size: model(model(x[:n])), pool=pool)
    model(torch.ones(40 * size, 8, device="cuda"))
graphs["chained"] = graph(
    "chained", lambda: graphs["shared 4"].outputs * 3, pool=graphs["shared 4"].pool(), warmup=0
)
pieces, squared = medusa.stage("piecewise", noting("piecewise", piecewise), pool=pool)

if torch.cuda.device_count() > 1:
    far = torch.ones(8, device="cuda:1")
    graphs["second GPU"] = graph("second GPU", lambda: far * 3, stream=torch.cuda.Stream(1))
with concurrent.futures.ThreadPoolExecutor(1) as executor:
    graphs["thread"] = executor.submit(graph, "thread", lambda: model(x)).result()

for seed in (1, 2):
    x.copy_(torch.arange(32.0).view(4, 8) / 8 * seed)
    pinned.fill_(seed)
    for name, one in graphs.items():
        if name == "chained":
            graphs["shared 4"].replay()
        one.replay()
        torch.ones(64, 8, device="cuda").mul_(7)
        shown[f"{name} {seed}"] = show(one.outputs)
    for piece in pieces:
        piece.replay()
    shown[f"piecewise {seed}"] = show(squared)

x.fill_(5)
thread = threading.Thread(target=graphs["same name"].replay)
thread.start()
thread.join()
shown["from a thread"] = show(graphs["same name"].outputs)

outputs = graphs["views"].outputs
assert graphs["nested"].outputs["again"] is graphs["nested"].outputs["list"][0]
assert graphs["objects"].outputs.state is state
assert outputs[7] is x
assert outputs[8].untyped_storage() is x.untyped_storage()
assert outputs[0].untyped_storage() is outputs[1].untyped_storage()
restored = {name: one.restored for name, one in graphs.items()}

# An output outlives its graph, and the memory goes back with the last of them.
kept = graphs["same name"].outputs
del graphs["same name"], one
torch.cuda.empty_cache()
assert kept.sum().item() == 4 * 32
torch.cuda.empty_cache()
free = torch.cuda.mem_get_info()[0]
del kept
torch.cuda.empty_cache()
freed = torch.cuda.mem_get_info()[0] - free
print("result", json.dumps({"shown": shown, "called": called, "restored": restored, "freed": freed}))
