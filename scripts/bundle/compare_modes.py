"""Times the PyTorch sample's start in the paper's four modes, and fails unless their tokens are the same.

Usage: compare_modes.py MEDUSA SAMPLE SAMPLE-OPTIONS...
"""

import json
import subprocess
import sys
import tempfile
import time
from typing import Any

Report = dict[str, Any]  # what the sample prints
TARGET = 0.6
PARTS = ("structure", "weights", "cache", "graphs")
MODES = {
    "sync": ["--mode", "graphs"],
    "with_cuda_graph": ["--mode", "medusa", "--async-load"],
    "async": ["--mode", "graphs", "--async-load"],
    "without_cuda_graph": ["--mode", "eager"],
}


def output_of(name: str, command: list[str]) -> str:
    print(f"-- {name}", file=sys.stderr)
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{name} ended with status {done.returncode}")
    return done.stdout


def put_off(report: Report) -> float:
    """What the first request took more than its repeat, such as for loading the prefill's kernels."""
    return max(float(report["requests"][0]["seconds"] - report["requests"][-1]["seconds"]), 0)


def loading(report: Report) -> float:
    return float(report["seconds"]["loading"]) + put_off(report)


def tokens(report: Report) -> list[list[list[int]]]:
    return [request["tokens"] for request in report["requests"]]


def is_emulated(report: Report) -> bool:
    return "emulated" in report["device"]


def print_heading(report: Report, options: list[str]) -> None:
    origin = "emulated" if is_emulated(report) else f"measured on {report['device']}"
    print(f"{origin}, one start each: decode.py {' '.join(options)}")
    print(f"  {report['model']}, PyTorch {report['pytorch']}, a cache of {report['cache_length']} tokens")
    print("  Loading leaves out imports and the context. The random weights come from memory, not a disk.")
    print(f"  {'seconds':20}" + "".join(f"{name:>10}" for name in (*PARTS, "ready", "put off", "loading")))


def print_row(mode: str, report: Report) -> None:
    seconds = [report["seconds"].get(part, 0) for part in (*PARTS, "loading")]
    print(f"  {mode:20}" + "".join(f"{one:10.3f}" for one in (*seconds, put_off(report), loading(report))))


def print_verdict(sync: Report, restored: Report) -> None:
    saved = 1 - loading(restored) / loading(sync)
    verdict = "not judged on the emulator" if is_emulated(sync) else "met" if saved >= TARGET else "MISSED"
    change = f"{abs(saved):.1%} {'shorter' if saved >= 0 else 'longer'}"
    print(f"  Loading is {change} than sync. The target, at least {TARGET:.0%} shorter, is {verdict}.")


def fault_in(reports: dict[str, Report]) -> str | None:
    expected = tokens(reports["sync"])
    if len({token for batch in expected for row in batch for token in row}) < 2:
        return "sync gave one token throughout, so comparing tokens shows nothing"
    if differing := [mode for mode, report in reports.items() if tokens(report) != expected]:
        return f"{' and '.join(differing)} gave other tokens than sync"
    ran = [stage for stage, restored in reports["with_cuda_graph"]["restored"].items() if not restored]
    return f"{len(ran)} stages were not restored, the first being {ran[0]}" if len(ran) > 1 else None


def main(medusa: str, script: str, *arguments: str) -> None:
    options = [*arguments, "--no-prefills"]
    probe = "from transformers import LlamaForCausalLM, Qwen2ForCausalLM, StaticCache, __version__ as v\n"
    probe += "assert int(v.split('.')[0]) >= 5, f'transformers {v} is older than 5'"
    if subprocess.run([sys.executable, "-c", probe], check=False).returncode != 0:
        options.append("--plain")
    sample = [sys.executable, script, "--json", *options]

    reports = {}
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/decode.medusa"
        # Capture comes first, so it pays for the cold caches of the disk and the driver.
        began = time.monotonic()
        output_of("capture", [medusa, "capture", "-o", archive, "--", *sample])
        capture_seconds = time.monotonic() - began
        for mode, more in MODES.items():
            prefix = [medusa, "run", archive, "--"] if mode == "with_cuda_graph" else []
            reports[mode] = json.loads(output_of(mode, [*prefix, *sample, *more]))
            if mode == "sync":
                print_heading(reports[mode], options)
            print_row(mode, reports[mode])
    print(f"  medusa capture took {capture_seconds:.0f} s, for both of its starts.")
    if fault := fault_in(reports):
        sys.exit(fault)
    print_verdict(reports["sync"], reports["with_cuda_graph"])


if __name__ == "__main__":
    main(*sys.argv[1:])
