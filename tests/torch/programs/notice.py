"""A model with many kinds of host value. VARIANT names the one that differs from the capture's."""

import contextvars
import dataclasses
import enum
import gc
import json
import os
import random
import sys
import tempfile
import threading
import time
import types
import uuid

import numpy
import torch
import triton
import triton.language as tl

import medusa_cuda.torch as medusa

sys.path.insert(0, os.environ["PACKAGES"])
import installed_layers

gc.freeze()  # which makes the collections around each stage quick
torch.manual_seed(0)
torch.set_grad_enabled(False)
VARIANT = os.environ["VARIANT"]
SECRET = os.environ.get("SECRET", "hunter2-at-capture")


def either(name, usual, changed):
    return changed if name == VARIANT else usual


class Kind(enum.Enum):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass(slots=True)
class Options:
    gain: float
    kind: Kind


@dataclasses.dataclass(frozen=True)
class Key:
    gain: float


class Metadata:
    def __init__(self):
        self.offset = OFFSET


OFFSET = either("constructor's global", 1.0, 2.0)
if VARIANT == "replaced function":
    torch.nn.functional.softsign = lambda y: y * 7


class Unusual:
    """Its values lie where a plain walk through attributes would not look."""

    def __init__(self):
        self.num_gpus = either("count", 2, 4)
        self.view = types.MappingProxyType({"gain": either("view", 1.0, 2.0)})
        self.local, self.context = threading.local(), contextvars.ContextVar("gain")
        self.local.gain = either("thread's own", 1.0, 2.0)
        self.context.set(either("context variable", 1.0, 2.0))
        self.lookup = {"gain": either("bound lookup", 1.0, 2.0)}.get
        self.by_key = {Key(either("frozen key", 1.0, 2.0)): 1}
        self.steps = either("order of names", ["sin", "cos"], ["cos", "sin"])
        # These keys, and their order, differ between any two starts.
        self.by_id, self.by_chance = {id(self): either("under an id", 1.0, 2.0)}, {uuid.uuid4().hex: 1}
        names = random.sample([f"a{number}" for number in range(20)], 20)
        self.shuffled = {
            name: either("in a shuffled dict", 1.0, 2.0) if name == "a7" else 1.0 for name in names
        }
        self.tenants = {SECRET: torch.ones(8, device="cuda")}

    def __call__(self, y):
        gain = self.view["gain"] * self.local.gain * self.context.get() * self.lookup("gain") / self.num_gpus
        gain *= (
            next(iter(self.by_key)).gain * self.by_id[id(self)] * len(self.by_chance) * self.shuffled["a7"]
        )
        y = torch.nn.functional.softsign(y * gain + Metadata().offset + (self.steps[0] == "sin"))
        return y * next(iter(self.tenants.values()))


class Model(torch.nn.Module):
    shift = either("class", 1.0, 2.0)

    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(8, 8).cuda()
        self._private = either("private", 1.0, 2.0)
        self.limit = either("none", None, 0.5)
        self.strength = {"default": [either("nested", 1.0, 2.0)], SECRET: 1.0}
        self.options = Options(either("slot", 1.0, 2.0), either("enum", Kind.LOW, Kind.HIGH))
        self.small = torch.tensor(either("CPU tensor", 1.0, 2.0))
        self.pinned = torch.tensor([either("pinned tensor", 1.0, 2.0)]).pin_memory()
        self.array = numpy.array([either("array", 1.0, 2.0)])
        self.activation = either("function", lambda y: y + 1, lambda y: y + 2)
        self.targets = {"query", "key", "value", either("set", "output", "gate")}
        self.password = SECRET
        self.unusual = Unusual()
        self.calls = either("counter's start", 0, 5)
        self.log = []
        # These differ between any two starts, or between machines.
        self.origin = (time.time(), uuid.uuid4().hex, repr(object()), tempfile.gettempdir())
        self.pid, self.name_hash = os.getpid(), hash("name")
        self.port, self.host = (8000, "first") if VARIANT != "elsewhere" else (8001, "second")
        self.unread, self.ticket, self.lots = random.random(), random.random(), [random.random()]

    def forward(self, x):
        self.calls += 1
        self.log.append(
            (
                self.calls,
                self.pid,
                self.name_hash,
                self.origin,
                self.port,
                self.host,
                self.ticket,
                self.lots,
                len(self.password),
            )
        )
        y = self.inner(x) * self._private * self.strength["default"][0] * self.options.gain + self.shift
        y = y * self.options.kind.value * self.small.item() * self.pinned.item() * float(self.array[0])
        y = self.activation(self.unusual(y)) * float(os.environ.get("GAIN", 1)) + ("gate" in self.targets)
        return installed_layers.scale(y if self.limit is None else y.clamp(max=self.limit))


class Calibrated:
    scale = None

    def __call__(self, x):
        if self.scale is None:
            self.scale = x.max().item() * 4
        return x / self.scale


@triton.autotune(
    [triton.Config({}, num_warps=warps) for warps in (1, 2)],
    key=[],
    do_bench=lambda call, quantiles: [call() and 1.0] * len(quantiles),
)
@triton.jit
def halve(pointer):
    places = pointer + tl.arange(0, 8)
    tl.store(places, tl.load(places) / 2)


def tuned():
    y = x + 1
    halve[(1,)](y)
    return y


def on_two_streams():
    main = torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        y = model.inner(x)
    main.wait_stream(side)
    y.record_stream(main)
    return y + 1


def with_event():
    y = x + 3
    done.record()
    return y


def counted():
    count.add_(1)
    return compiled(x) * temperature


model, calibrated = Model(), Calibrated()
x, count = torch.ones(8, device="cuda"), torch.zeros(1, device="cuda")
side, done = torch.cuda.Stream(), torch.cuda.Event(external=True)
compiled = torch.compile(lambda y: y + torch.ones_like(y), backend="eager")
temperature = either("after compiling", 1.0, 2.0)
if VARIANT == "hook":
    model.inner.register_forward_hook(lambda _module, _inputs, output: output * 2)
if VARIANT == "global hook":
    torch.nn.modules.module.register_module_forward_hook(lambda _module, _inputs, output: output * 2)
medusa.configure(token=os.environ.get("TOKEN", "hunter2-as-a-setting"))
medusa.may_differ("ticket")
medusa.track(model=model)
medusa.scratch(count)

functions = {"first": lambda: model(x), "second": lambda: model(x) + 1}
if os.environ.get("EFFECTS"):
    functions = {
        "streams": on_two_streams,
        "calibrates": lambda: calibrated(x),
        "calibrated": lambda: calibrated(x) + 1,
        "tunes": tuned,
        "tuned": lambda: tuned() + 1,
        "event": with_event,
        "compiles": lambda: compiled(x),
        "compiled": counted,
    }
graphs = {}
for name, function in functions.items():
    if name == "second":
        model.strength["default"][0] *= either("between stages", 1, 3)
    graphs[name] = medusa.graph(name, function, warmup=0 if name == "compiled" else 2)
medusa.ready()

assert count.item() == 0
x.fill_(7)
for name, graph in graphs.items():
    graph.replay()
    assert (name, VARIANT) == ("first", "between stages") or torch.equal(graph.outputs, functions[name]()), (
        name
    )
print("result", json.dumps({}))
