"""A second vLLM plugin, with which tests change what a start meets. Their variables choose what it does."""

import ctypes
import functools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

_ballast = []


def register():
    if stage := os.environ.get("DISTURB_STAGE"):
        _miss_on_last_rank(stage)
    if os.environ.get("DISTURB_HOST"):
        _keep_state()
    if os.environ.get("DISTURB_HOOK"):
        _hook_the_model()
    if os.environ.get("DISTURB_WATCH"):
        _log_steps()
    if os.environ.get("DISTURB_LOOP_TIME"):
        _time_the_loop()
    if os.environ.get("DISTURB_ARTIFACTS"):
        _spoil_artifacts()
    if folder := os.environ.get("DISTURB_SOURCE"):
        _overlay_traced_module(Path(folder))
    if size := os.environ.get("DISTURB_MEMORY"):
        _hold_memory(int(size))
    if os.environ.get("DISTURB_TUNER"):
        _tune_attention()
    if tokens := os.environ.get("DISTURB_LIBRARY"):
        _set_up_under_capture(int(tokens))


def _miss_on_last_rank(stage):
    from medusa_cuda import api

    begin = api.stage_begin

    def stage_begin(name):
        from torch import distributed

        if name == stage and distributed.get_rank() == distributed.get_world_size() - 1:
            api.fail_condition("the test says so")
        return begin(name)

    api.stage_begin = stage_begin


def _keep_state():
    """As a model would whose results depend on a count of its passes, and on a set that one adds to."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    load, run = GPUModelRunner.load_model, CudaGraphManager.run_pw_graph

    def load_model(self, *arguments, **options):
        load(self, *arguments, **options)
        vars(self.get_model()).update(passes=1, seen=set())

    def run_pw_graph(self, model, model_inputs):
        model.passes += 1
        if model.passes == 3:
            model.seen.add("a second pass")
        return run(self, model, model_inputs) * (1 + model.passes / 16 + len(model.seen))

    GPUModelRunner.load_model = load_model
    CudaGraphManager.run_pw_graph = run_pw_graph


def _log_steps():
    """Logs, in their order, the steps of a start that Medusa skips or moves."""
    from torch._inductor.codecache import PyCodeCache
    from vllm.compilation.backends import VllmBackend
    from vllm.compilation.piecewise_backend import PiecewiseBackend
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    def log(owner, name, step):
        original = getattr(owner, name)

        @functools.wraps(original)
        def logged(*arguments, **options):
            result = original(*arguments, **options)
            print(f"step done: {step}", file=sys.stderr)
            return result

        setattr(owner, name, logged)

    log(PyCodeCache, "load_by_key_path", "kernels")
    log(DefaultModelLoader, "load_weights", "weights")
    log(VllmBackend, "__call__", "trace")
    log(PiecewiseBackend, "__call__", "forward")
    log(GPUModelRunner, "profile_run", "profile")


def _time_the_loop():
    """Logs the processor time of the capture loop's own thread, for start_times.py."""
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    capture = ModelCudaGraphManager.capture

    @functools.wraps(capture)
    def timed(*arguments, **options):
        began = time.thread_time()
        result = capture(*arguments, **options)
        print(f"seconds in the capture loop: {time.thread_time() - began}", file=sys.stderr)
        return result

    ModelCudaGraphManager.capture = timed


def _spoil_artifacts():
    """As a release of Inductor would that cannot read what it has saved."""
    from torch._inductor import CompiledArtifact

    def load(**_):
        raise EOFError

    CompiledArtifact.load = load


def _overlay_traced_module(folder):
    """As if an edited copy of a module of the compiled model had been imported from another folder."""
    from vllm.model_executor.layers import utils

    (folder / "utils.py").write_text(Path(utils.__file__).read_text() + "# edited\n")
    utils.__file__ = str(folder / "utils.py")


def _hook_the_model():
    """As a plugin would that steers the model's output."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    load = GPUModelRunner.load_model

    def load_model(self, *arguments, **options):
        load(self, *arguments, **options)
        self.get_model().register_forward_hook(lambda _module, _inputs, output: output.mul_(2))

    GPUModelRunner.load_model = load_model


def _hold_memory(size):
    """As a library would that takes more of the engine's budget than it did at capture."""
    import torch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    profile = GPUModelRunner.profile_run

    def profile_run(self, **options):
        profile(self, **options)
        _ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

    GPUModelRunner.profile_run = profile_run


def _after_attention(action):
    """`action` takes the output, inside full graphs and between the pieces of the others."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    forward = FlashAttentionImpl.forward

    def forward_and_act(*arguments, **options):
        output = forward(*arguments, **options)
        action(output)
        return output

    FlashAttentionImpl.forward = forward_and_act


@functools.cache
def _tuned_factor():
    from vllm import envs

    choice = Path(envs.VLLM_CACHE_ROOT, "tuner", "choice")
    if not choice.exists():
        choice.parent.mkdir(parents=True, exist_ok=True)
        choice.write_text(str(random.SystemRandom().uniform(1, 2)))
    # Another process reads it, so a warm start leaves no sign in this one that the file is needed.
    return float(subprocess.check_output(["cat", choice]))


def _tune_attention():
    """As a tuner would that chooses differently whenever its cache is empty, with other results each time."""
    _after_attention(lambda output: output.mul_(_tuned_factor()))


def _set_up_under_capture(tokens):
    """As a C++ library would that notes on the host that the full graph of this size has been captured, and
    computes wrongly without that note. No memory on the GPU, graph or Python object shows the difference."""
    import torch
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_char_p
    run = ModelCudaGraphManager.run_fullgraph

    def note(output):
        if torch.cuda.is_current_stream_capturing() and len(output) == tokens:
            libc.setenv(b"DISTURBED_LIBRARY_IS_SET_UP", b"1", 1)

    def run_fullgraph(self, batch):
        output = run(self, batch)
        is_wrong = batch.num_tokens == tokens and libc.getenv(b"DISTURBED_LIBRARY_IS_SET_UP") is None
        return output * 1.25 if is_wrong else output

    _after_attention(note)
    ModelCudaGraphManager.run_fullgraph = run_fullgraph
