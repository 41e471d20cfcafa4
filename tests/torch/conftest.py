"""Starts the programs in `programs/` normally, under `medusa capture` and under `medusa run`."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MEDUSA = Path(os.environ.get("MEDUSA_BUILD_DIR", ROOT / "build")) / "bin/medusa"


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
        self.command = [sys.executable, str(Path(__file__).parent / "programs" / script), *arguments]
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
        assert done.returncode == 0, done.stdout + done.stderr
        lines = [
            line.removeprefix("result ") for line in done.stdout.splitlines() if line.startswith("result ")
        ]
        results = sorted(map(json.loads, lines), key=lambda result: result.get("rank", 0))
        ranks = json.loads(self.report.read_text())["ranks"] if self.report.exists() else []
        ranks.sort(key=lambda rank: rank["rank"])
        return Start(done.stderr, results, [{one["name"]: one for one in rank["stages"]} for rank in ranks])

    def normal(self, variant="", **more):
        return self._start([], variant, **more)

    def capture(self, variant="", **more):
        return self._start([MEDUSA, "capture", "-o", self.archive, "--"], variant, **more)

    def restore(self, variant="", **more):
        return self._start([MEDUSA, "run", self.archive, "--report", self.report, "--"], variant, **more)

    def verify(self, variant="", **more):
        return self._start([MEDUSA, "verify", self.archive, "--"], variant, **more)


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return lambda *arguments, **variables: Program(tmp_path_factory.mktemp("start"), *arguments, **variables)
