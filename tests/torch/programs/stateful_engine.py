"""An engine whose forward passes leave each kind of state on the host. Each kind has a stage of its own."""

import collections
import dataclasses
import gc
import json
import types

import torch

from medusa_cuda.engines import answers, caches, plugin, stores

passes = 5
plans = {}
chosen = torch.nn.functional.relu


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int


class Model(torch.nn.Module):
    instances = 1

    def __init__(self):
        super().__init__()
        self.inputs = torch.ones(4, device="cuda")
        self.metadata = self.first_metadata = types.SimpleNamespace(splits=1)
        self.dtype, self.size, self.activation = torch.float32, torch.Size([2]), torch.nn.functional.relu
        self.second_metadata = types.SimpleNamespace(splits=1)
        self.current, self.table, self.is_set_up = self.first_metadata, {(4, 1): 4}, False
        self.queue, self.frozen = collections.deque(), Frozen(1)
        self.log, self.by_shape, self.seen = [], {}, set()
        self.lengths, self.activations = torch.zeros(2), [self.inputs + 1, self.inputs + 2]
        self.is_causal = True  # as a pass before the stages has left it
        self.backend = types.SimpleNamespace(is_set_up=True)
        self.calls, self.view, self.handle = 0, self.inputs[:1], 0

    def forward(self, kind):
        global passes, chosen
        output = self.inputs * 2
        match kind:
            case "attribute" | "first warm-up" | "second warm-up":
                self.calls += 1
            case "global":
                passes, chosen = passes + 1, torch.nn.functional.silu
                plans[4, 1] = "plan"
            case "class":
                Model.instances += 1
            case "containers":
                self.log += ["a", "b"]
                self.by_shape[output.shape] = {"rows": 4}
            case "object":
                self.metadata = types.SimpleNamespace(splits=2, owner=self)
            case "tensors":
                self.view, self.hidden = self.inputs[:3], self.inputs + 5
            case "activations" | "more activations":
                self.activations.clear()
                self.activations += [self.inputs + len(kind), self.inputs * 3]
            case "lookalikes":
                self.dtype, self.size, self.activation = (
                    torch.float16,
                    torch.Size([3]),
                    torch.nn.functional.silu,
                )
                self.current, self.table[4, 1] = self.second_metadata, 8
            case "flag":
                self.is_set_up = True
            case "cleared flag":
                self.is_causal = True
            case "new object's flag":
                self.backend.is_set_up = True
            case "queue":
                self.queue.append(1)
            case "frozen":
                object.__setattr__(self.frozen, "size", 2)
            case "set":
                self.seen.add(kind)
            case "host tensor":
                self.lengths += 1
            case "removal":
                self.log.pop()
            case "pointer":
                self.handle = (1 << 40, "bytes")
        return output


def capture(kind):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(kind)
    graphs[kind] = graph, output


def plan(kind):
    model.is_causal = model.is_causal and kind != "cleared flag"
    if kind == "new object's flag":
        model.backend = types.SimpleNamespace(is_set_up=False)


def run(kind):
    graph, output = graphs[kind]
    graph.replay()
    return output.tolist()


def warm_up(kind):
    model(kind)


KINDS = (
    "attribute",
    "global",
    "class",
    "containers",
    "object",
    "tensors",
    "activations",
    "more activations",
    "lookalikes",
    "flag",
    "cleared flag",
    "new object's flag",
    "queue",
    "frozen",
    "set",
    "host tensor",
    "removal",
    "pointer",
)
gc.freeze()
model, graphs = Model(), {}
if plugin.is_wanted():
    start = plugin.Start(
        plugin.Engine("Stateful", "__main__", [], [], [], ()), lambda own: [own], lambda: True
    )
    start.restore_caches(caches.Caches({}, {}))
    start.take_model(plugin.Settings({}), [], model)
    roots = {"model": model, "graphs": graphs}
    with start.capturing():
        for name in ("first warm-up", "second warm-up"):
            stores.stage(name, lambda name=name: warm_up(name), roots, is_warm_up=True)
        for name in KINDS:
            plan(name)
            stores.stage(name, lambda name=name: capture(name), roots)
    start.answer(answers.Answer(name, run(name)) for name in KINDS)
    start.finish()
else:
    warm_up("first warm-up")
    warm_up("second warm-up")
    for name in KINDS:
        plan(name)
        capture(name)
state = {
    "outputs": [run(name) for name in KINDS],
    "numbers": [model.calls, passes, Model.instances, model.handle, model.lengths.tolist()],
    "containers": repr((chosen.__name__, plans, model.log, model.by_shape, model.seen)),
    "lookalikes": repr((model.dtype, model.size, model.activation.__name__, model.table, model.frozen)),
    "others": [model.current is model.second_metadata, model.is_set_up, model.is_causal, len(model.queue)],
    "objects": [model.metadata.splits, model.metadata.owner is model, model.first_metadata.splits],
    "tensors": [model.view.tolist(), model.hidden.tolist(), model.activations[0].tolist()],
}
print("result", json.dumps(state))
