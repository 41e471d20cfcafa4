"""A small engine that knows nothing of Medusa, and a whole plugin for it.

Tests set VARIANT, VERSION, FIRST_RUNS, CALIBRATES and MUTE to disturb it.
"""

import gc
import json
import os
import uuid
from pathlib import Path

import torch

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines import admission, answers, caches, host_state, identity, patching, plugin

__version__ = os.environ.get("VERSION", "1.0")
VARIANT = os.environ["VARIANT"]


class Engine:
    def __init__(self):
        self.settings = {"sizes": [4, 2], "port": os.getpid(), "api_key": os.environ["API_KEY"]}
        self.settings["buffer"] = f"{'file' if VARIANT == 'file' else 'buffer'}:{uuid.uuid4()}"
        self.settings["backend"] = "other-backend" if VARIANT == "backend" else "usual-backend"
        self.settings["lora"] = VARIANT == "lora"
        self.inputs = torch.ones(4, 8, device="cuda")
        self.graphs = {}

    def start(self):
        self.load()
        self.capture_all()

    def load(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LeakyReLU()).cuda()
        self.model[1].negative_slope = 0.5 if VARIANT == "slope" else 0.1
        if VARIANT == "hook":
            self.model.register_forward_hook(lambda _module, _inputs, output: output * 2)
        Path(os.environ["THIRD_CACHE"], "settings.json").write_text(self.settings["api_key"])
        Path(os.environ["THIRD_CACHE"], "kernel").write_text("compiled")

    def capture_all(self):
        for size in self.settings["sizes"]:
            self.graphs[size] = self.capture_one(size)

    def capture_one(self, size):
        self.model(self.inputs[:size])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, self.model(self.inputs[:size])

    def run(self, size):
        graph, output = self.graphs[size]
        graph.replay()
        return output.flatten().tolist()


def register():
    described = plugin.Engine("Third", "__main__", ["1.0"], ["THIRD_*"], ["*_CACHE"], settings_packages=())
    seams = {"__main__:Engine.load": (), "__main__:Engine.capture_one": ("size",)}
    if not plugin.is_wanted() or not plugin.fits(described, seams):
        return
    start = plugin.Start(described, lambda own: [own], lambda: True)

    def load(original, engine):
        if not start.admits(lambda: "Medusa does not support LoRA" if engine.settings["lora"] else None):
            return original(engine)
        start.restore_caches(caches.Caches({"third": os.environ["THIRD_CACHE"]}, {"third": "THIRD_CACHE"}))
        original(engine)
        table = identity.settings("third", engine.settings, omit=["*.port"])
        settings = plugin.Settings(table, secrets=identity.secrets(table))
        is_tried = start.admits(lambda: admission.untested("a slope") if VARIANT == "new" else None)
        if is_tried and start.admits(
            lambda: start.take_model(settings, [], engine.model, inputs=engine.inputs)
        ):
            start.until_finished(
                patching.wrap(engine, "capture_one", lambda one, size: capture_one(one, engine, size)),
                patching.wrap(engine, "capture_all", lambda loop: capture_all(loop, engine)),
            )
        return None

    def capture_one(original, engine, size):
        def work():
            if os.environ.get("FIRST_RUNS") and not engine.graphs:
                api.always_run("the test says so")
            with host_state.unchanged({"engine": engine}):
                return original(size)

        return medusa.stage(f"decode/{size}", work)

    def capture_all(original, engine):
        if os.environ.get("CALIBRATES"):
            medusa.value("calibration", lambda: setattr(engine.model[1], "negative_slope", 0.3))
        with start.capturing():
            original()
        sizes = [*engine.graphs, *([3] if os.environ.get("MUTE") else [])]  # which has no graph
        start.answer(answers.Answer(f"decode/{size}", engine.run(size)) for size in sizes)
        start.finish()

    patching.wrap_seam("__main__:Engine.load", load)


gc.freeze()  # which makes the collections around each stage quick
torch.set_grad_enabled(False)
register()
engine = Engine()
engine.start()
print("result", json.dumps({"outputs": engine.run(4)}))
