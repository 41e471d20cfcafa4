"""Compares the emulator with the results that the contract tests wrote on a GPU."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PROGRAMS = ("contract_test", "nccl_contract_test")
MACHINE = {
    "emulated": bool,
    "gpu": str,
    "compute_capability": str,
    "devices": int,
    "cuda_version": int,
    "driver": str,
}
# A test that was skipped, or cut short, says nothing about the driver.
DECIDED = ("passed", "failed")

Results = dict[str, Any]


class UnusableError(Exception):
    """The file cannot stand for a GPU."""


@dataclass
class Comparison:
    compared: list[str] = field(default_factory=list)  # names of tests
    left_out: list[str] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)


def _has_shape(results: Any) -> bool:
    def is_test(test: Any) -> bool:
        return test["outcome"] in (*DECIDED, "skipped", "unfinished") and all(
            isinstance(value, kind)
            for part, kind in (("observations", str), ("quirks", bool))
            for value in test.get(part, {}).values()
        )

    try:
        return (
            results["format"] == 1
            and all(isinstance(results["machine"][key], kind) for key, kind in MACHINE.items())
            and all(map(is_test, results["tests"].values()))
        )
    except (AttributeError, KeyError, TypeError):
        return False


def read_gpu_results(path: Path) -> Results:
    try:
        results: Results = json.loads(path.read_bytes())
    except ValueError as error:
        raise UnusableError(f"{path.name} is not JSON: {error}") from error
    if not _has_shape(results):
        raise UnusableError(f"{path.name} is not in format 1 of the contract tests' results")
    if results["machine"]["emulated"]:
        raise UnusableError(f"{path.name} was written on the emulator, so it says nothing about a GPU")
    return results


def settings_like(results: Results) -> dict[str, str]:
    """The variables that give the emulator this GPU's model, and the quirks that it showed."""
    machine = results["machine"]
    quirks = {
        name: seen for test in results["tests"].values() for name, seen in test.get("quirks", {}).items()
    }
    return {
        "MEDUSA_EMULATOR_NAME": machine["gpu"],
        "MEDUSA_EMULATOR_COMPUTE_CAPABILITY": machine["compute_capability"],
        "MEDUSA_EMULATOR_DEVICES": str(machine["devices"]),
        "MEDUSA_EMULATOR_DRIVER_VERSION": str(machine["cuda_version"]),
        "MEDUSA_EMULATOR_QUIRKS": ",".join(name if seen else f"-{name}" for name, seen in quirks.items()),
    }


def run_on_emulator(build: Path, tests: Iterable[str], settings: Mapping[str, str]) -> Results:
    """Runs those contract tests, with no setting of the emulator but the given ones."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MEDUSA_EMULATOR_", "GTEST_", "CUDA_VISIBLE_DEVICES"))
    }
    selection = "--gtest_filter=" + ":".join(tests)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        own = {"LD_LIBRARY_PATH": str(build / "lib/medusa/emulator"), "MEDUSA_CONTRACT_RESULTS": str(path)}
        for program in PROGRAMS:
            command = [build / "libexec/tests" / program, selection]
            ended = subprocess.run(
                command, env=inherited | own | dict(settings), capture_output=True, check=False
            )
            if ended.returncode not in (0, 1):  # 1 means that a test failed, which the results say too
                raise UnusableError(
                    f"{program} ended with status {ended.returncode}: {ended.stderr.decode()}"
                )
        results: Results = json.loads(path.read_bytes()) if path.exists() else {"tests": {}}
        return results


def _differences(on_gpu: Results, emulated: Results) -> Iterator[str]:
    if on_gpu["outcome"] != emulated["outcome"]:
        yield f"it {on_gpu['outcome']} on the GPU, and {emulated['outcome']} on the emulator"
    for part in ("quirks", "observations"):
        for question, answer in on_gpu.get(part, {}).items():
            own = emulated.get(part, {}).get(question)
            if own != answer:
                yield f"{question}: {answer!r} on the GPU, and {own!r} on the emulator"


def compare(path: Path, build: Path) -> Comparison:
    results = read_gpu_results(path)
    emulated = run_on_emulator(build, results["tests"], settings_like(results))["tests"]
    comparison = Comparison()
    for name, on_gpu in results["tests"].items():
        if on_gpu["outcome"] in DECIDED and name in emulated and emulated[name]["outcome"] != "skipped":
            comparison.compared.append(name)
            comparison.disagreements += [f"{name}: {one}" for one in _differences(on_gpu, emulated[name])]
        else:
            comparison.left_out.append(name)
    if not comparison.compared:
        raise UnusableError(f"none of the tests in {path.name} ran to its end both there and on the emulator")
    return comparison
