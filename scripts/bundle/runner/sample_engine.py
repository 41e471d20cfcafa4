"""The steps that start the sample engine, which is written in C++."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

from .job import FailedError, Job, SkippedError, text_of
from .machine import Machine
from .report import origin_of

Start = dict[str, Any]  # what the engine prints with --json
FIGURES = ("startup_seconds", "weights_seconds", "first_token_seconds", "tokens_per_second")
FEW_GRAPHS = ("--batch-sizes", "1,2,4,8", "--profile-tokens", "16", "--context", "256")


def _timed_options(machine: Machine) -> list[str]:
    generated = ["--layers", "2"] if machine.is_emulated else ["--layers", "32", "--width", "1024"]
    model = ["--model", str(machine.model)] if machine.model else generated
    return [*model, *FEW_GRAPHS] if machine.is_emulated else model


def _tokens(start: Start) -> list[list[int]]:
    return [completion["tokens"] for completion in start["completions"]]


def _compare_starts(job: Job, rounds: int, options: Sequence[str]) -> str:
    """The capture comes first and warms the driver's caches, so that neither kind of start pays for that."""
    medusa, archive = job.machine.medusa, job.folder / "engine.medusa"
    engine = [str(job.machine.bundle / "bin/medusa-sample-llm"), "--json", *options]
    job.output_of("capture", [medusa, "capture", "-o", archive, "--", *engine])
    normal: list[Start] = []
    restored: list[Start] = []
    for _ in range(rounds):
        normal.append(json.loads(job.output_of("a normal start", engine)))
        output = job.output_of("a restored start", [medusa, "run", archive, "--strict", "--", *engine])
        restored.append(json.loads(output))
    job.write_log(f"{json.dumps(normal[0])[:2000]}\n{json.dumps(restored[0])[:2000]}")
    if not any(_tokens(normal[0])):
        raise FailedError("the engine gave no tokens")
    for start in restored:
        if {stage["restored"] for stage in start["stages"]} != {True}:
            raise FailedError("a stage was not restored")
        if _tokens(start) != _tokens(normal[0]):
            raise FailedError("a restored start gave other tokens than the normal one")

    origin = origin_of(normal[0]["device"])
    job.figures.append(f"{job.name}, {origin}, median of {rounds}: medusa-sample-llm {' '.join(options)}")
    job.figures.append(f"  {'':22} {'normal':>12} {'restored':>12}")
    for name in FIGURES:
        medians = (statistics.median(start[name] for start in starts) for starts in (normal, restored))
        job.figures.append(f"  {name:22}" + "".join(f" {median:12.3f}" for median in medians))
    job.figures.append(f"  {'archive_bytes':22} {'':12} {archive.stat().st_size:12}")
    return "every stage restored, and the tokens are the same"


def timings(job: Job) -> str:
    return _compare_starts(job, 3, [*_timed_options(job.machine), "--prompt", "Hello", "--max-tokens", "32"])


def two_ranks(job: Job, all_reduce: str) -> str:
    if all_reduce == "nccl" and job.machine.nccl is None:
        raise SkippedError("this machine has no libnccl.so.2")
    options = ["--tensor-parallel", "2", *FEW_GRAPHS, "--workload", "100", "--all-reduce", all_reduce]
    return _compare_starts(job, 1, options)


def experiment(job: Job, name: str, options: Sequence[str]) -> str:
    """Runs `medusa eval`. Its tables go into the report, and its files into a folder beside that."""
    folder, tables = job.machine.beside_report("-eval"), job.folder / "tables"
    words = [*options, "--", *_timed_options(job.machine)]
    problem = job.supervise([job.machine.medusa, "eval", name, "-o", folder, *words], output=tables)
    job.figures += (f"{job.name}: medusa eval {name} {' '.join(words)}", text_of(tables).rstrip())
    if problem:
        raise FailedError(problem)
    return f"its files are in {folder.name}/{name}"
