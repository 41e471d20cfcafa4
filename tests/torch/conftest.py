"""Starts the programs in `programs/` normally, under `medusa capture` and under `medusa run`."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/torch/programs"
MEDUSA = Path(os.environ.get("MEDUSA_BUILD_DIR", ROOT / "build")) / "bin/medusa"
# conda-forge's Triton finds neither the emulator nor an assembler for compute capability 12.0.
TRITON_TOOLS = (
    {"TRITON_LIBCUDA_PATH": f"{sys.prefix}/lib", "TRITON_PTXAS_BLACKWELL_PATH": f"{sys.prefix}/bin/ptxas"}
    if "MEDUSA_EMULATOR_COMPUTE_CAPABILITY" in os.environ
    else {}
)


def evidence_of(archive):
    """What capture compared, and what it made of the differences."""
    shown = subprocess.run([MEDUSA, "inspect", "--json", archive], capture_output=True, check=True)
    return json.loads(shown.stdout)["evidence"]


def saved_bytes(archive):
    """All of the archive's chunks, decompressed."""
    data = archive.read_bytes()
    frames = data[64 : -32 * int.from_bytes(data[12:16], "little")]
    path = f"{sys.prefix}/bin:{os.environ['PATH']}"  # the GPU bundle puts its own zstd on PATH
    return subprocess.check_output(["zstd", "-dc"], input=frames, env={"PATH": path})


@dataclass
class Start:
    log: str
    results: list  # what each process printed after "result ", in the order of the ranks
    stages: list  # from the report, for each rank: a stage's name gives its entry

    def outcomes(self, rank=0):
        return {name: stage["reason"] or stage["outcome"] for name, stage in self.stages[rank].items()}

    def message(self, name, rank=0):
        return self.stages[rank][name]["message"]


class Program:
    def __init__(self, folder, script, *arguments, **variables):
        self.command = [sys.executable, str(PROGRAMS / script), *arguments]
        self.archive = folder / "test.medusa"
        self.report = folder / "report.json"
        self.variables = variables

    def _start(self, prefix, variant, arguments=(), **variables):
        self.report.unlink(missing_ok=True)
        done = subprocess.run(
            [*map(str, prefix), *self.command, *arguments],
            env=os.environ | self.variables | variables | {"VARIANT": variant},
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        return self._read(done.returncode, done.stdout, done.stderr)

    def _read(self, status, output, log):
        assert status == 0, output + log
        lines = [line.removeprefix("result ") for line in output.splitlines() if line.startswith("result ")]
        results = sorted(map(json.loads, lines), key=lambda result: result.get("rank", 0))
        ranks = json.loads(self.report.read_text())["ranks"] if self.report.exists() else []
        ranks.sort(key=lambda rank: rank["rank"])
        return Start(log, results, [{one["name"]: one for one in rank["stages"]} for rank in ranks])

    def normal(self, variant="", **more):
        return self._start([], variant, **more)

    def capture(self, variant="", *, medusa=MEDUSA, **more):
        return self._start([medusa, "capture", "-o", self.archive, "--"], variant, **more)

    def restore(self, variant="", **more):
        return self._start([MEDUSA, "run", self.archive, "--report", self.report, "--"], variant, **more)

    @contextlib.contextmanager
    def forking(self, *modules):
        """Gives a quicker `restore`, for variables that are not read while PyTorch or `modules` load."""
        python, script, *fixed = self.command
        outputs = [self.report.with_name(name) for name in ("output", "log")]
        command = [
            MEDUSA,
            "run",
            self.archive,
            "--report",
            self.report,
            "--",
            python,
            PROGRAMS / "forking.py",
            *modules,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=os.environ | self.variables, text=True, **pipes) as parent:

            def restore(variant="", arguments=(), **variables):
                self.report.unlink(missing_ok=True)
                request = {
                    "arguments": [script, *fixed, *arguments],
                    "variables": variables | {"VARIANT": variant},
                    "outputs": list(map(str, outputs)),
                }
                print(json.dumps(request), file=parent.stdin, flush=True)
                return self._read(int(parent.stdout.readline()), *(one.read_text() for one in outputs))

            yield restore

    def evidence(self):
        return evidence_of(self.archive)

    def verify(self, variant="", **more):
        return self._start([MEDUSA, "verify", self.archive, "--"], variant, **more)


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return lambda *arguments, **variables: Program(tmp_path_factory.mktemp("start"), *arguments, **variables)
