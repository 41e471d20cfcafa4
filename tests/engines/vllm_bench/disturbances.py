"""A second vLLM plugin, with which tests change what a start meets. Their variables choose what it does."""

import os

_ballast = []


def register():
    if stage := os.environ.get("DISTURB_STAGE"):
        _miss_on_last_rank(stage)
    if os.environ.get("DISTURB_HOST"):
        _count_passes()
    if size := os.environ.get("DISTURB_MEMORY"):
        _hold_memory(int(size))


def _miss_on_last_rank(stage):
    from medusa_cuda import api

    begin = api.stage_begin

    def stage_begin(name):
        from torch import distributed

        if name == stage and distributed.get_rank() == distributed.get_world_size() - 1:
            api.fail_condition("the test says so")
        return begin(name)

    api.stage_begin = stage_begin


def _count_passes():
    """As a model would that keeps state on the host."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    run = CudaGraphManager.run_pw_graph

    def run_pw_graph(self, model, model_inputs):
        model.passes = getattr(model, "passes", 0) + 1
        return run(self, model, model_inputs)

    CudaGraphManager.run_pw_graph = run_pw_graph


def _hold_memory(size):
    """As a library would that takes more of the engine's budget than it did at capture."""
    import torch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    profile = GPUModelRunner.profile_run

    def profile_run(self, **options):
        profile(self, **options)
        _ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

    GPUModelRunner.profile_run = profile_run
