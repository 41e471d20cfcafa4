"""Times stock vLLM and SGLang from the start of the process to the first token.

The kinds of start take turns. docs/internals/start-times.md gives the method and the figures.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import conftest

# Each phase ends with the first line of the log that holds this text.
PHASES = {
    "vllm": {
        "front end": "non-default args",
        "spawning": "Initializing a V1 LLM engine",
        "loading": "Model loading took",
        "profiling": "Available KV cache memory",
        "graphs": "Graph capturing finished",
    },
    "sglang": {
        "front end": "server_args=",
        "spawning": "Init parallel begin",
        "loading": "Load weight end",
        "graphs": "max_total_num_tokens=",
    },
}
KINDS = ("warm", "restored", "tuned", "empty")
LATER_PROMPTS = [[list(range(5, 6 + 5 * (number % 5)))] * (1 + number % 2) for number in range(20)]


def describe(engine, model, sizes=None):
    """Returns the command, its variables, and the arguments and variables that an expert would add."""
    if engine == "vllm":
        from test_vllm import BENCH, PREFIX, SIZES, SMALL

        command = [PREFIX / "bin/vllm", "serve", model, *SMALL]
        if sizes:
            of_each_kind = list(range(1, (sizes + 1) // 2 + 1))
            command[-3:] = [
                of_each_kind[-1],
                "--compilation-config",
                json.dumps(dict.fromkeys(SIZES, of_each_kind)),
            ]
        tuning = ("--load-format", "runai_streamer"), {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
        return command, BENCH | {"DISTURB_LOOP_TIME": 1}, tuning
    from test_sglang import BENCH, NEW_STORE, SEED, SERVE, SETTINGS

    return [*NEW_STORE, *SERVE, "--model-path", model, *SETTINGS, *SEED], BENCH, None


def processes_of(session):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[3]) == session:
                yield stat.parent


def kernel_seconds(session):
    """The processor time of the emulator's threads that run kernels and copies."""
    total = 0
    for task in (task for process in processes_of(session) for task in process.glob("task/*")):
        with contextlib.suppress(OSError):
            if (task / "comm").read_bytes().strip() in (b"medusa-stream", b"medusa-ptx"):
                total += int((task / "schedstat").read_bytes().split()[0]) / 1e9
    return total


def memory_bytes(session):
    """Anonymous and shared memory, with each page counted once among the processes."""
    total = 0
    for process in processes_of(session):
        with contextlib.suppress(OSError):
            rows = (line.split() for line in (process / "smaps_rollup").read_bytes().splitlines())
            total += sum(1024 * int(row[1]) for row in rows if row[0] in (b"Pss_Anon:", b"Pss_Shmem:"))
    return total


def time_start(server, phases, kind, prefix, arguments, variables):
    began = time.monotonic()
    ends, peak, sampled = {}, 0, began
    with server._process(kind, prefix, arguments, variables) as (process, client):
        while "ready" not in ends:
            assert process.poll() is None, server._text()[-8000:]
            time.sleep(0.05)
            log, now = server._text(), time.monotonic()
            ends |= {name: now - began for name, text in phases.items() if name not in ends and text in log}
            if now - sampled > 1:
                peak, sampled = max(peak, memory_bytes(process.pid)), now
            with contextlib.suppress(OSError):
                client.get("/health")
                ends["ready"] = time.monotonic() - began
        answers = [client.complete([5, 6, 7], max_tokens=1)]
        ends["first request"] = time.monotonic() - began
        in_kernels = kernel_seconds(process.pid)
        began = time.monotonic()
        for prompts in LATER_PROMPTS:
            choices = client.complete(prompts, max_tokens=2)
            # Which steps two prompts share depends on timing, and so may their probabilities' last bits.
            answers.append(choices if len(prompts) == 1 else [tokens for tokens, _ in choices])
        later = time.monotonic() - began
        peak = max(peak, memory_bytes(process.pid))
    figures = dict(
        zip(
            ends,
            (end - start for start, end in zip([0, *ends.values()], ends.values(), strict=False)),
            strict=True,
        )
    )
    if loops := re.findall(r"seconds in the capture loop: (\S+)", server._text()):
        figures["capture loop"] = sum(map(float, loops))
    return answers, figures | {
        "in kernels": in_kernels,
        "first token": ends["first request"] - in_kernels,
        "20 requests": later,
        "peak MiB": peak / 2**20,
    }


def home_in(folder):
    (folder / "inductor").mkdir(parents=True, exist_ok=True)
    return {"HOME": folder, "TORCHINDUCTOR_CACHE_DIR": folder / "inductor"}


def measure(options, folder):
    conftest.write_model(folder / "model", num_hidden_layers=options.layers, **conftest.MODELS[options.model])
    command, variables, tuning = describe(options.engine, "model", options.sizes)
    variables = variables | home_in(folder / "home") | {"MEDUSA_EMULATOR_UNTIDY": None}
    server = conftest.Server(folder, command, lambda _: None, **variables)
    if not server.archive.exists():
        print("Capturing, which also fills the caches", file=sys.stderr)
        server.capture()
        server.normal()  # without Medusa, an engine can keep some of its kernels in other folders
    kinds = [kind for kind in options.kinds if kind != "tuned" or tuning]
    runs, reference = {kind: [] for kind in kinds}, None
    for repetition in range(options.repetitions):
        for kind in kinds:
            print(f"{kind}, start {repetition + 1} of {options.repetitions}", file=sys.stderr)
            shutil.rmtree(folder / "pod", ignore_errors=True)
            pod = home_in(folder / "pod") | {"TMPDIR": folder / "pod"}
            prefix = [conftest.MEDUSA, "run", server.archive, "--strict", "--"] if kind == "restored" else []
            changes = {"warm": ((), {}), "tuned": tuning}.get(kind, ((), pod))
            answers, figures = time_start(server, PHASES[options.engine], kind, prefix, *changes)
            if kind in ("warm", "restored"):  # a start that tunes for itself may give other last bits
                reference = reference or answers
                assert answers == reference, f"the {kind} start answered otherwise"
            runs[kind].append(figures)
    return runs


def show(options, runs):
    medians = {
        kind: {name: statistics.median(one[name] for one in all_runs if name in one) for name in all_runs[0]}
        for kind, all_runs in runs.items()
    }
    print(f"{options.engine}, {options.model} with {options.layers} layers, on {os.cpu_count()} cores.")
    print(f"Measured on the host, with an emulated GPU. Medians of {options.repetitions}, in seconds.")
    print(f"{'':15}" + "".join(f"{kind:>10}" for kind in medians))
    for name in dict.fromkeys(name for figures in medians.values() for name in figures):
        print(
            f"{name:15}" + "".join(f"{figures.get(name, float('nan')):10.2f}" for figures in medians.values())
        )
    for kind in (kind for kind in medians if kind != "restored" and "restored" in medians):
        names = (
            one for one in ("first token", "20 requests", "capture loop", "peak MiB") if one in medians[kind]
        )
        ratios = (f"{name} {medians['restored'][name] / medians[kind][name]:.2f}" for name in names)
        print(f"Restored against {kind}: {', '.join(ratios)}")


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench engines", description=__doc__)
    parser.add_argument("engine", choices=PHASES)
    parser.add_argument("--model", choices=conftest.MODELS, default="llama")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--sizes", type=int, help="how many batch sizes vLLM makes graphs for, from 4 to 60")
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="the starts to time")
    parser.add_argument(
        "--folder", type=Path, help="keep the model, caches, archive and logs here, and reuse them"
    )
    parser.add_argument("--json", type=Path, help="also write every start's figures")
    options = parser.parse_args()
    if options.layers < 1 or options.repetitions < 1:
        parser.error("--layers and --repetitions must be at least 1")
    if options.sizes is not None and (options.engine != "vllm" or not 4 <= options.sizes <= 60):
        parser.error("--sizes is for vllm, and must be from 4 to 60")
    with tempfile.TemporaryDirectory() as scratch:
        name = "-".join(
            map(str, filter(None, (options.engine, options.model, options.layers, options.sizes)))
        )
        runs = measure(options, (options.folder or Path(scratch)).resolve() / name)
    if options.json:
        options.json.write_text(json.dumps(runs, indent=1))
    show(options, runs)


if __name__ == "__main__":
    main()
