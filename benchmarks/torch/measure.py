"""Times the PyTorch package's own work in restored starts. `scripts/bench torch` runs it."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

Seconds = dict[str, float]  # as start.py prints them


def output_of(command: Sequence[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}error: {' '.join(command)} failed")
    return result.stdout


def normal(workload: str) -> list[str]:
    return [sys.executable, str(Path(__file__).resolve().with_name("start.py")), workload]


def restored(workload: str, medusa: str, scratch: str) -> list[str]:
    """Captures the workload, and returns the command that restores it."""
    archive = f"{scratch}/{workload}.medusa"
    output_of([medusa, "capture", "--no-check", "-o", archive, "--", *normal(workload)])
    return [medusa, "run", archive, "--", *normal(workload)]


def alternate(measured: Sequence[str], baseline: Sequence[str], rounds: int) -> list[list[Seconds]]:
    """Every second round begins with the baseline."""
    results = []
    for number in range(rounds):
        step = -1 if number % 2 else 1
        results.append([json.loads(output_of(one)) for one in (measured, baseline)[::step]][::step])
    return results


def show(name: str, rounds: list[list[Seconds]], figure: str, target: str) -> None:
    measured, baseline = (statistics.median(one[side][figure] for one in rounds) for side in (0, 1))
    ratios = [one[figure] / other[figure] for one, other in rounds]
    print(
        f"{name}: {measured * 1e3:.0f} ms against {baseline * 1e3:.0f} ms, "
        f"ratio {statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f}); {target}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench torch", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--only", type=re.compile, default="", help="matches many_stages or engine_loop")
    parser.add_argument("--repetitions", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write every repetition's times")
    options = parser.parse_args()
    if options.repetitions < 1 or not any(map(options.only.search, ("many_stages", "engine_loop"))):
        parser.error("--repetitions must be above 0, and --only must match an experiment")
    print("Emulated processor time: medians, and the median and range of each round's ratio.")
    medusa, results = str(options.build / "bin/medusa"), {}
    with tempfile.TemporaryDirectory() as scratch:
        if options.only.search("many_stages"):
            many, one = (restored(workload, medusa, scratch) for workload in ("many_stages", "one_stage"))
            rounds = results["many_stages"] = alternate(many, one, options.repetitions)
            name = "35 calls of medusa.graph against one stage"
            show(f"{name}, all threads until the graphs are built", rounds, "built", "target at most 1.25")
            show(f"{name}, the calling thread in the stages", rounds, "stages", "no target")
        if options.only.search("engine_loop"):
            loop = restored("engine_loop", medusa, scratch)
            rounds = results["engine_loop"] = alternate(loop, normal("engine_loop"), options.repetitions)
            name = "A stand-in engine's loop, restored against normal"
            show(f"{name}, the calling thread in the loop", rounds, "stages", "target at most 0.1")
            show(f"{name}, all threads until the graphs are built", rounds, "built", "no target")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
