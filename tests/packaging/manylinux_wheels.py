"""Installs and uses the wheels of scripts/wheel on a system that has only glibc 2.28 and conda's Python.

`scripts/test-packaging manylinux` runs this.
"""

import json
import os
import unittest
from pathlib import Path

from containers import SANDBOX, bind, new_folder
from installs import SAMPLE, SCRATCH, run

WHEELS = Path(os.environ["MEDUSA_TEST_WHEELS"])
SYSTEM = SCRATCH / "old-system"


def setUpModule() -> None:
    packages = ["sysroot_linux-64=2.28", "python=3.10"]
    run(
        "micromamba",
        "create",
        "--yes",
        "--no-pyc",
        "--prefix",
        SYSTEM,
        "--override-channels",
        "-c",
        "conda-forge",
        *packages,
    )


class OldSystem:
    """Its /work has a Python environment with one wheel."""

    def __init__(self, name: str) -> None:
        (self.wheel,) = WHEELS.glob(f"{name}-*-py3-none-manylinux_2_28_x86_64.whl")
        self.work = new_folder(0o755)
        self.mounts = bind(self.wheel, f"/{self.wheel.name}")
        self.run(SYSTEM / "bin/python", "-m", "venv", "/work")
        self.run("pip", "install", "--no-index", "--no-compile", f"/{self.wheel.name}")

    def run(self, *command: str | Path, **variables: str) -> str:
        (glibc,) = SYSTEM.glob("x86_64-conda-linux-gnu/sysroot/lib64")
        mounts = ["--tmpfs", "/tmp", *bind(glibc, "/lib64"), *bind(SYSTEM, SYSTEM)]
        mounts += [*bind(self.work, "/work", "--bind"), "--chdir", "/work", *self.mounts]
        variables = {"PATH": "/work/bin", "HOME": "/work", **variables}
        settings = [word for pair in variables.items() for word in ("--setenv", *pair)]
        return run(*SANDBOX, *mounts, "--clearenv", *settings, *command)


class Wheels(unittest.TestCase):
    full: OldSystem
    runtime: OldSystem

    @classmethod
    def setUpClass(cls) -> None:
        cls.full, cls.runtime = OldSystem("medusa_cuda"), OldSystem("medusa_cuda_runtime")
        # The small wheel's system has the emulator as its driver, and the sample as its engine.
        cls.runtime.mounts += bind(cls.full.work / "lib/medusa/emulator", "/driver")
        cls.runtime.mounts += bind(cls.full.work / "bin", "/engine")

    def assert_restores(self, system: OldSystem, program: list[str], driver: str) -> None:
        variables = {"LD_LIBRARY_PATH": driver, "MEDUSA_EMULATOR_DEVICES": "2"}
        normal = json.loads(system.run(*program, **variables))
        system.run("medusa", "capture", "-o", "test.medusa", "--", *program, **variables)
        restored = json.loads(
            system.run("medusa", "run", "test.medusa", "--strict", "--", *program, **variables)
        )
        self.assertEqual({stage["restored"] for stage in restored["stages"]}, {True})
        self.assertTrue(normal["completions"][0]["tokens"])
        self.assertEqual(restored["completions"][0]["tokens"], normal["completions"][0]["tokens"])

    def assert_self_test_passes(self, system: OldSystem, *options: str, **variables: str) -> None:
        system.run("medusa", "doctor", "--self-test", *options, MEDUSA_EMULATOR_DEVICES="2", **variables)
        report = json.loads((system.work / "medusa-self-test.json").read_text())
        self.assertEqual({check["outcome"] for check in report["checks"]}, {"passed"})

    def test_the_full_wheel_restores_one_rank_and_two(self) -> None:
        for options in ([], ["--tensor-parallel=2"], ["--tensor-parallel=2", "--all-reduce=nccl"]):
            with self.subTest(options):
                self.assert_restores(self.full, SAMPLE + options, "/work/lib/medusa/emulator")

    def test_the_small_wheel_restores(self) -> None:
        self.assert_restores(self.runtime, [f"/engine/{SAMPLE[0]}", *SAMPLE[1:]], "/driver")

    def test_both_self_tests_pass(self) -> None:
        self.assert_self_test_passes(self.full, "--emulate")
        self.assert_self_test_passes(self.runtime, LD_LIBRARY_PATH="/driver")

    def test_the_sample_serves_and_a_program_with_no_medusa_calls_runs(self) -> None:
        server = ["medusa-sample-llm", "--port=8000", *SAMPLE[3:]]
        ready = "--ready-url=http://127.0.0.1:8000/health"
        self.full.run(
            "medusa", "capture", "--emulate", ready, "--timeout=120", "-o", "served.medusa", "--", *server
        )
        plain = ["--emulate", "--", "medusa-sample-plain", "2"]
        self.full.run("medusa", "capture", "-o", "plain.medusa", *plain)
        self.assertIn("batch 2: ", self.full.run("medusa", "run", "plain.medusa", "--strict", *plain))

    def test_the_evaluation_runs(self) -> None:
        options = ["--profile=qwen-4b", "--mode=sync", "--qps=2", "--requests=7", "--json"]
        self.assertEqual(json.loads(self.full.run("medusa", "eval", "simulate", *options))["count"], 7)

    def test_python_runs_under_medusa_with_that_glibc_and_loads_each_stand_in(self) -> None:
        script = """if True:
            import ctypes, glob, os, medusa_cuda
            for path in glob.glob("/work/lib/medusa/emulator/*.so.*"):
                ctypes.CDLL(path)
            print(os.confstr("CS_GNU_LIBC_VERSION"), "libmedusa.so" in open("/proc/self/maps").read())"""
        output = self.full.run("medusa", "run", "none.medusa", "--emulate", "--", "python", "-c", script)
        self.assertEqual(output, "glibc 2.28 True\n")

    def test_no_file_looks_for_libraries_in_the_folders_of_the_build(self) -> None:
        files = [*self.full.work.glob("bin/medusa*"), *self.full.work.glob("lib/medusa/**/*.so*")]
        files += [self.full.work / "lib/libmedusa.so", self.full.work / "lib/medusa/self-test"]
        self.assertNotRegex(run("readelf", "--dynamic", *files), r"path: \[(.*:)?/")

    def test_the_notices_cover_the_samples_libraries(self) -> None:
        for project in ("httplib", "pcre2", "utf8proc"):
            (notice,) = self.full.work.glob(f"share/medusa/notices/*{project}*.txt")
            self.assertIn("Copyright", notice.read_text())
