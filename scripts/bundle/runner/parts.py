"""What the bundle runs. The parts come in the order of what we most need to learn from a GPU."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import decode, driver, pytorch, sample_engine
from .benchmarks import run_benchmarks
from .google_tests import programs_in, run_tests
from .job import Job
from .machine import CORES
from .schedule import Group, Part, Step
from .vllm import serve_with_vllm
from .workloads import WORKLOADS, run_workload

SHARDS = min(max(CORES // 2, 2), 8)
SILENCE_IN_COMPANY = 120  # programs that run side by side wait for their turns on the GPU
TTFT_LOAD = ("--qps", "4", "--duration", "3", "--max-output", "32", "--prespawn", "--spares", "1")


def _alone(seconds: int, name: str, work: Callable[[Job], str], silence: float = 45) -> Group:
    return Group(seconds, [Step(name, work, silence)])


def _benchmarks(seconds: int, name: str, selection: str) -> Group:
    return _alone(seconds, name, partial(run_benchmarks, selection=selection), 90)


def _experiment(seconds: int, name: str, *options: str) -> Group:
    return _alone(seconds, f"eval_{name}", partial(sample_engine.experiment, name=name, options=options))


class _TestPrograms:
    """Hands out each of the bundle's test programs once, so that `the_rest` has all that no part names."""

    def __init__(self, bundle: Path) -> None:
        self._left = programs_in(bundle)

    def alone(self, seconds: int, name: str, run: Callable[..., str] = run_tests) -> Group:
        if name not in self._left:
            return Group(seconds, [])
        return _alone(seconds, name, partial(run, variables=self._left.pop(name)))

    def the_rest(self, seconds: int) -> Group:
        def step(name: str, variables: dict[str, str]) -> Step:
            shards = SHARDS if name == "starts_test" else 1
            return Step(name, partial(run_tests, variables=variables, shards=shards), SILENCE_IN_COMPANY)

        return Group(seconds, [step(*program) for program in self._left.items()])


def _package_tests(bundle: Path) -> list[Group]:
    files = sorted((bundle / "share/tests/torch").glob("test_*.py"))
    steps = {
        name: Step(f"torch_tests_{name}", partial(pytorch.package_tests, file=file), pytorch.SILENCE)
        for name, file in ((file.stem.removeprefix("test_"), file) for file in files)
    }
    watches_memory = [steps.pop("outputs")] if "outputs" in steps else []
    return [Group(300, list(steps.values())), Group(120, watches_memory)]


def all_parts(bundle: Path) -> list[Part]:
    """A step runs alone if it takes times, watches the GPU's free memory, or has ranks that share a GPU."""
    tests = _TestPrograms(bundle)
    contract = [
        _alone(10, "doctor", driver.doctor),
        tests.alone(150, "contract_test", driver.contract_tests),
        _alone(90, "self_test", driver.self_test),
        tests.alone(60, "cublas_test"),
        tests.alone(90, "nccl_contract_test", driver.contract_tests),
    ]
    workloads = [
        Step(one.step_name, partial(run_workload, workload=one), pytorch.SILENCE) for one in WORKLOADS
    ]
    gains = [
        _benchmarks(100, "latency", "^(latency|replay)/"),
        _benchmarks(40, "no_medusa_calls", "^no_medusa_calls/"),
        _alone(220, "torch_no_medusa_calls", decode.with_no_medusa_calls, pytorch.SILENCE),
        _alone(60, "timings", sample_engine.timings),
    ]
    ranks = [
        _alone(60, "two_ranks_custom", partial(sample_engine.two_ranks, all_reduce="custom")),
        _alone(80, "two_ranks_nccl", partial(sample_engine.two_ranks, all_reduce="nccl")),
        tests.alone(90, "rank_starts_test"),
        tests.alone(90, "nccl_starts_test"),
        tests.alone(90, "sample_ranks_test"),
    ]
    restores = tests.alone(150, "sample_restore_test")
    # A GPU takes minutes to capture 2,560 graphs, and some 10 seconds for each capture of 256. The
    # benchmarks of NCCL's graphs need NCCL and eight ranks.
    other_benchmarks = "-^(latency|replay|no_medusa_calls|tenfold|growth|archiving_256|nccl)"
    experiments = [
        _experiment(120, "startup", "--repeats", "1"),
        _experiment(100, "decode", "--repeats", "1", "--batch-sizes", "1,8"),
        _experiment(180, "ttft", *TTFT_LOAD),
    ]
    return [
        Part("driver", "Does the driver behave as Medusa assumes?", contract),
        Part("kernels", "Do real libraries' graphs restore, with no false alarm?", [Group(400, workloads)]),
        Part(
            "vllm",
            "Does stock vLLM restore, and how much sooner is it ready?",
            [_alone(400, "vllm_serve", serve_with_vllm, math.inf)],  # its starts log to files of their own
        ),
        Part("gains", "Does building slow serving, and do programs with no Medusa calls gain?", gains),
        Part(
            "decode",
            "How much of a PyTorch model's loading is saved?",
            [_alone(400, "torch_decode", decode.four_modes, pytorch.SILENCE)],
        ),
        Part("ranks", "Do ranks restore together, over CUDA IPC and over NCCL?", ranks),
        Part("starts", "Do the tests of whole starts pass?", [tests.the_rest(280), restores]),
        Part("package", "Do the PyTorch package's tests pass?", _package_tests(bundle)),
        Part("speed", "Are the other speed targets met?", [_benchmarks(400, "benchmarks", other_benchmarks)]),
        Part("experiments", "What do the evaluation's experiments measure?", experiments),
    ]
