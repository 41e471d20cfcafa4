"""Runs stock tinygrad and Numba without Medusa, under `medusa capture` and under `medusa run`."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).resolve().parent / "programs"
BUILD = Path(os.environ.get("MEDUSA_BUILD_DIR", PROGRAMS.parents[2] / "build"))
MEDUSA = BUILD / "bin/medusa"
TOOLKIT = Path(sysconfig.get_path("purelib"), "nvidia/cu13")


class Client:
    """Keeps what each of a program's three starts printed, and the report of the last."""

    def __init__(self, folder, *arguments, **variables):
        self.variables = os.environ | variables
        self.variables |= {
            "LD_LIBRARY_PATH": f"{BUILD}/lib/medusa/emulator:{TOOLKIT}/lib",
            "MEDUSA_EMULATOR_DEVICES": "2",
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": f"{sys.prefix}/bytecode",
            "XDG_CACHE_HOME": str(folder / "cache"),
            "NUMBA_CUDA_LOW_OCCUPANCY_WARNINGS": "0",
        }
        self.command = [sys.executable, *arguments]
        archive, report = folder / "test.medusa", folder / "report.json"
        self.normal = self._start()
        self.captured = self._start(MEDUSA, "capture", "-o", archive, "--")
        self.restored = self._start(MEDUSA, "run", archive, "--strict", "--report", report, "--")
        ranks = json.loads(report.read_text())["ranks"]
        self.graphs = [graph for rank in ranks for graph in rank["stages"]]

    def _start(self, *prefix):
        done = subprocess.run(
            [*prefix, *self.command], env=self.variables, capture_output=True, text=True, timeout=900
        )
        print(done.stderr)
        assert done.returncode == 0, done.stdout
        return done

    def check_results(self):
        normal, captured, restored = (
            re.findall("^result .*", start.stdout, re.MULTILINE)
            for start in (self.normal, self.captured, self.restored)
        )
        assert normal
        starts = len(captured) // len(normal)
        assert starts >= 2 and captured == starts * normal
        assert restored == normal

    def check_graphs(self, count, prepared):
        # Only capture's second start waits for the background, so only its count does not depend on timing.
        assert re.search(
            rf"^medusa: prepared {prepared} of {count} graph", self.captured.stderr, re.MULTILINE
        )
        assert len(self.graphs) == count


@pytest.mark.parametrize(
    ("program", "compiler", "graphs", "prepared"),
    [
        ("decode", "CUDA", 1, 1),
        ("decode", "PTX", 1, 1),
        ("training", "PTX", 1, 1),
        ("two_gpus", "CUDA", 1, 0),  # a graph with copies in both contexts is not prepared
    ],
)
def test_tinygrad(tmp_path, program, compiler, graphs, prepared):
    client = Client(tmp_path, PROGRAMS / f"tinygrad_{program}.py", DEV=f"CUDA:{compiler}")
    client.check_results()
    client.check_graphs(graphs, prepared)


def test_numba_graphs(tmp_path):
    client = Client(tmp_path, PROGRAMS / "numba_graphs.py")
    client.check_results()
    client.check_graphs(3, prepared=2)
    assert client.graphs[2]["message"] == "it may retain user objects"


def test_numba_streams(tmp_path):
    client = Client(tmp_path, PROGRAMS / "numba_streams.py")
    client.check_results()
    client.check_graphs(1, prepared=1)


def test_numbas_own_tests(tmp_path):
    # Numba's other tests compile kernels to machine code alone, which the emulator cannot run.
    names = """array_attr context_stack.TestContextAPI context_stack.TestContextStack cuda_auto_context
        cuda_memory deallocations events host_alloc pinned reset_device select_device streams"""
    modules = [f"cudadrv.test_{name}" for name in names.split()]
    Client(tmp_path, PROGRAMS / "numba_own_tests.py", *modules).check_results()
