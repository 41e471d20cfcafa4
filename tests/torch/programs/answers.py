"""Three graphs in one pool. VARIANT chooses what the one in the middle does, and each gives an answer.

Each start adds a line to the file that the argument names.
"""

import ctypes
import gc
import json
import os
import sys
from pathlib import Path

import torch

import medusa_cuda.torch as medusa

gc.freeze()  # which makes the collections around each stage quick
torch.manual_seed(5)
torch.set_grad_enabled(False)
VARIANT, _, OPTION = os.environ["VARIANT"].partition(", ")
with Path(sys.argv[1]).open("a") as starts:
    print("start", file=starts)


def start_number():
    return len(Path(sys.argv[1]).read_text().splitlines())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(64).cuda())
        self.average = torch.nn.Parameter(torch.zeros(64, device="cuda"))
        self.register_buffer("calls", torch.zeros(3, device="cuda"))
        self.staging = torch.empty(64, device="cuda")
        self.terms = torch.randn(64, 64).cuda()
        self.places = (torch.arange(64 * 64) % 64).cuda()

    def plain(self):
        return x * self.weight + 1

    def through_staging(self):
        torch.mul(x, self.weight, out=self.staging)
        return self.staging + 1

    def changing_a_parameter(self):
        self.average.add_(self.increment)  # which no answer reads
        return self.plain()

    def changing_a_buffer(self):
        self.calls.add_(self.increment)
        return self.plain()

    def with_atomics(self):
        return x.clone().index_add_(0, self.places, self.terms.flatten())

    def in_parts(self, rows):
        """How the sum rounds depends on `rows`."""
        return x + sum(part.sum(0) for part in self.terms.split(rows))

    def setting_the_input(self):
        host.value = 7.0
        return self.plain()


def tune():
    """Like a tuner that goes by timings, it chooses differently in each start."""
    return 16 + start_number()


model = Model()
x = torch.ones(64, device="cuda")
host = ctypes.c_double(2.0)  # state in C, which only an answer can show
medusa.track(model=model, x=x)
rows = medusa.value("tuning", tune) if VARIANT == "tuner" else None
functions = {
    "first": lambda: x * 2 + 1,
    "middle": {
        "empty afterwards": model.plain,
        "staging": model.through_staging,
        "parameter": model.changing_a_parameter,
        "buffer": model.changing_a_buffer,
        "atomics": model.with_atomics,
        "tuner": lambda: model.in_parts(rows),
        "host": model.setting_the_input,
    }[VARIANT],
    "last": lambda: x * 3 + 2,
}
pool = torch.cuda.graph_pool_handle()
graphs = {}
for name, function in functions.items():
    if name == "middle":  # it takes a block that was free at the end of the last stage
        model.increment = torch.full((1,), float(os.environ.get("INCREMENT", 1)), device="cuda")
    graphs[name] = medusa.graph(name, function, pool=pool)
if VARIANT == "empty afterwards":
    medusa.value("temporaries", lambda: (x + 5).sum().item())
    unwritten = torch.empty(64, device="cuda")


def replay(name):
    x.fill_(host.value if name == "middle" else 3.0)
    graphs[name].replay()
    return graphs[name].outputs


if OPTION != "no answers" and medusa.begin_answers():
    for name in graphs:
        medusa.answer(name, replay(name))
    medusa.answer("eager", functions["middle"]() if VARIANT != "host" else model.plain(), eager=True)
    if VARIANT == "tuner":  # this choice is made outside stages, so no start inherits it
        medusa.answer("tuned eagerly", model.in_parts(tune()), eager=True)
    medusa.answer("other kinds", [3, True, x.long()])
    medusa.answer("text", "the same in every start")
medusa.ready()

shown = {name: replay(name).tolist() for name in graphs}
shown |= {"average": model.average.tolist(), "calls": model.calls.tolist()}
os.write(1, f"result {json.dumps(shown)}\n".encode())  # in one piece, since capture may end the program now
