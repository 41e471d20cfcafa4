"""The steps that time the PyTorch sample. A missed target is not a failure, but other tokens are."""

import json
import statistics
import time
from typing import Any

from .job import FailedError, Job
from .pytorch import python_lacks, use_pytorch
from .report import origin_of

Start = dict[str, Any]  # what the sample prints
TARGET = 0.6
PHASES = ("structure", "weights", "cache", "graphs")
MODES = {
    "sync": ["--mode", "graphs"],
    "with_cuda_graph": ["--mode", "medusa", "--async-load"],
    "async": ["--mode", "graphs", "--async-load"],
    "without_cuda_graph": ["--mode", "eager"],
}
EMULATED_SIZES = ["--shape", "tiny-qwen", "--batch-sizes", "1,2", "--max-tokens", "4"]
# At this shape, each token of the cache takes 100 MiB for a batch of 256.
_LARGE_MODEL = ["--shape", "qwen1.5-4b", "--prompt-tokens", "16", "--max-tokens", "4", "--context", "256"]
_HAS_TRANSFORMERS_5 = """
from transformers import LlamaForCausalLM, Qwen2ForCausalLM, StaticCache, __version__ as v
assert int(v.split(".")[0]) >= 5, f"transformers {v} is older than 5"
"""


def _sample(job: Job, batch_sizes: list[int]) -> list[str]:
    use_pytorch(job)
    large = [*_LARGE_MODEL, "--batch-sizes", ",".join(map(str, batch_sizes))]
    options = [*(EMULATED_SIZES if job.machine.is_emulated else large), "--no-prefills"]
    if error := python_lacks(job, _HAS_TRANSFORMERS_5):
        job.write_log(f"The model is built in plain PyTorch: {error}")
        options.append("--plain")
    return [job.machine.python, str(job.machine.bundle / "share/samples/torch/decode.py"), "--json", *options]


def _put_off(start: Start) -> float:
    """What the first request took more than its repeat, such as for loading the prefill's kernels."""
    return max(float(start["requests"][0]["seconds"] - start["requests"][-1]["seconds"]), 0)


def _loading(start: Start) -> float:
    return float(start["seconds"]["loading"]) + _put_off(start)


def _tokens(start: Start) -> list[list[list[int]]]:
    return [request["tokens"] for request in start["requests"]]


def _heading(job: Job, start: Start, how_many: str, sample: list[str]) -> list[str]:
    return [
        f"{job.name}, {origin_of(start['device'])}, {how_many}: decode.py {' '.join(sample[3:])}",
        f"  {start['model']}, PyTorch {start['pytorch']}, a cache of {start['cache_length']} tokens",
        "  Loading leaves out imports and the context. The random weights come from memory, not a disk.",
        f"  {'seconds':20}" + "".join(f"{name:>10}" for name in (*PHASES, "ready", "put off", "loading")),
    ]


def _row(name: str, start: Start) -> str:
    seconds = [start["seconds"].get(phase, 0) for phase in (*PHASES, "loading")]
    return f"  {name:20}" + "".join(f"{one:10.3f}" for one in (*seconds, _put_off(start), _loading(start)))


def _change(saved: float) -> str:
    return f"{abs(saved):.1%} {'shorter' if saved >= 0 else 'longer'}"


def _require_same_tokens(starts: dict[str, Start]) -> None:
    first, *_ = starts
    expected = _tokens(starts[first])
    if len({token for batch in expected for row in batch for token in row}) < 2:
        raise FailedError(f"{first} gave one token throughout, so comparing tokens shows nothing")
    if differing := [name for name, start in starts.items() if _tokens(start) != expected]:
        raise FailedError(f"{' and '.join(differing)} gave other tokens than {first}")


def four_modes(job: Job) -> str:
    """Capture comes first, so it pays for the cold caches of the disk and the driver."""
    sample = _sample(job, [1, 2, 4, *range(8, 257, 8)])
    medusa, archive = job.machine.medusa, job.folder / "decode.medusa"
    began = time.monotonic()
    job.output_of("capture", [medusa, "capture", "-o", archive, "--", *sample])
    capture_seconds = time.monotonic() - began
    starts: dict[str, Start] = {}
    for mode, options in MODES.items():
        prefix = [str(medusa), "run", str(archive), "--"] if mode == "with_cuda_graph" else []
        starts[mode] = json.loads(job.output_of(mode, [*prefix, *sample, *options]))
        if len(starts) == 1:
            job.figures += _heading(job, starts[mode], "one start each", sample)
        job.figures.append(_row(mode, starts[mode]))
    job.figures.append(f"  medusa capture took {capture_seconds:.0f} s, for all of its starts.")

    _require_same_tokens(starts)
    ran = [stage for stage, restored in starts["with_cuda_graph"]["restored"].items() if not restored]
    if len(ran) > 1:
        raise FailedError(f"{len(ran)} stages were not restored, the first being {ran[0]}")
    saved = 1 - _loading(starts["with_cuda_graph"]) / _loading(starts["sync"])
    verdict = "met" if saved >= TARGET else "MISSED"
    if origin_of(starts["sync"]["device"]) == "emulated":
        verdict = "not judged on the emulator"
    job.figures.append(
        f"  Loading is {_change(saved)} than sync. The target, at least {TARGET:.0%} shorter, is {verdict}."
    )
    return "the tokens are the same in all four modes"


def with_no_medusa_calls(job: Job) -> str:
    """Times the sample's ordinary capture code, which makes no Medusa call, with and without `medusa run`."""
    sample = [*_sample(job, [1, 2, 4, *range(8, 65, 8)]), "--mode", "graphs"]
    medusa, archive, report = job.machine.medusa, job.folder / "plain.medusa", job.folder / "report.json"
    job.output_of("capture", [medusa, "capture", "-o", archive, "--", *sample])
    prefixes = {"normal": [], "medusa run": [str(medusa), "run", str(archive), "--report", str(report), "--"]}
    starts: dict[str, Start] = {}
    for number in (1, 2):
        for kind, prefix in prefixes.items():
            name = f"{kind} {number}"
            starts[name] = json.loads(job.output_of(name, [*prefix, *sample]))
            if len(starts) == 1:
                job.figures += _heading(job, starts[name], "two starts each", sample)
            job.figures.append(_row(name, starts[name]))
    _require_same_tokens(starts)

    without, under = ([_loading(starts[f"{kind} {number}"]) for number in (1, 2)] for kind in prefixes)
    noise = max(abs(first - second) for first, second in (without, under)) / statistics.mean(without)
    ranks = json.loads(report.read_text())["ranks"]
    graphs = [graph["outcome"] for rank in ranks for graph in rank["stages"]]
    job.figures += (
        f"  Under medusa run, loading is {_change(1 - sum(under) / sum(without))}. "
        f"Two starts of one kind differ by up to {noise:.1%}, so a smaller change shows nothing.",
        f"  The last start got {graphs.count('restored')} of {len(graphs)} graphs prepared.",
    )
    return "the tokens are the same with and without Medusa"
