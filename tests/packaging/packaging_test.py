"""Installs Medusa as a user would, outside the checkout. scripts/test-packaging runs this."""

import json
import os
import re
import shutil
import subprocess
import unittest
import zipfile
from pathlib import Path

from installs import (
    BUILD,
    ROOT,
    SAMPLE,
    SCRATCH,
    attempt,
    copy_of_source,
    like_the_build,
    new_environment,
    path_with,
    run,
    runtime_wheel,
    setting,
    starts,
    wheel,
)

TORCH_PYTHON = BUILD / "torch/bin/python"
TORCH_SAMPLE = ROOT / "samples/torch/decode.py"
# What any machine has that runs Python on a GPU.
COMMON_LIBRARIES = re.compile(
    r"(linux-vdso|ld-linux-x86-64|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z|ssl|crypto))\.so"
)


class Installation(unittest.TestCase):
    """What holds however Medusa was installed."""

    prefix: Path

    def configure_outside_project(self, folder: str, *options: str) -> subprocess.CompletedProcess[str]:
        source = shutil.copytree(Path(__file__).parent / "outside", self.prefix / folder)
        driver = f"-DDRIVER_FOLDER={self.prefix}/lib/medusa/emulator"
        toolkit = like_the_build()["CUDA_HOME"]
        return attempt(
            "cmake",
            "-S",
            source,
            "-B",
            source / "build",
            driver,
            *options,
            PATH=path_with(self.prefix),
            CUDA_HOME=toolkit,
        )

    def test_the_sample_restores(self) -> None:
        normal, restored = map(json.loads, starts(self.prefix, *SAMPLE))
        self.assertEqual({stage["restored"] for stage in restored["stages"]}, {True})
        self.assertTrue(normal["completions"][0]["tokens"])
        self.assertEqual(restored["completions"][0]["tokens"], normal["completions"][0]["tokens"])

    def test_the_sample_with_no_medusa_calls_runs(self) -> None:
        normal, restored = starts(self.prefix, "medusa-sample-plain", "2")
        self.assertIn("batch 2: ", normal)
        self.assertEqual(restored, normal)

    def test_the_self_test_passes_with_no_other_program_on_the_path(self) -> None:
        file = self.prefix / "self-test.json"
        command = ["medusa", "doctor", "--self-test", "--emulate", f"--output={file}"]
        run(*command, PATH=self.prefix / "bin", MEDUSA_EMULATOR_DEVICES="2")
        report = json.loads(file.read_text())
        self.assertEqual({check["outcome"] for check in report["checks"]}, {"passed"})
        self.assertIn("nccl-calls", [check["name"] for check in report["checks"]])

    def test_the_evaluation_runs(self) -> None:
        simulate = [
            "eval",
            "simulate",
            "--profile=qwen-4b",
            "--mode=sync",
            "--qps=2",
            "--requests=7",
            "--json",
        ]
        self.assertEqual(json.loads(run(self.prefix / "bin/medusa", *simulate))["count"], 7)

    def test_it_has_the_notices_of_the_code_that_is_built_in(self) -> None:
        notices = self.prefix / "share/medusa/notices"
        for project in ("chart", "cli11", "fmt", "httplib", "json", "lz4", "protozero", "xxhash", "zstd"):
            found = [path.read_text() for path in notices.glob(f"*{project}*.txt")]
            self.assertIn("Copyright", "".join(found), project)
        self.assertIn("Apache License", (notices / "common-licenses/Apache-2.0").read_text())

    def test_an_outside_project_finds_the_package_and_restores(self) -> None:
        configured = self.configure_outside_project(
            "outside", f"-DWANTED_VERSION={setting('CMAKE_PROJECT_VERSION')}"
        )
        self.assertEqual(configured.returncode, 0, configured.stderr)
        build = self.prefix / "outside/build"
        self.assertIn(
            f"medusa_DIR:PATH={self.prefix}/lib/cmake/medusa\n", (build / "CMakeCache.txt").read_text()
        )
        run("cmake", "--build", build)
        self.assertEqual(starts(self.prefix, build / "outside"), ("ran 1234\n", "restored 1234\n"))


class Wheel(Installation):
    @classmethod
    def setUpClass(cls) -> None:
        cls.prefix = new_environment("from-wheel")
        run(cls.prefix / "bin/pip", "install", "--no-index", wheel())

    def test_one_wheel_serves_every_python(self) -> None:
        self.assertEqual(
            wheel().name, f"medusa_cuda-{setting('CMAKE_PROJECT_VERSION')}-py3-none-linux_x86_64.whl"
        )

    def test_the_package_is_typed_and_declares_the_engines_plugins(self) -> None:
        script = """if True:
            import importlib.metadata, importlib.resources
            print(importlib.resources.files("medusa_cuda").joinpath("py.typed").is_file())
            for point in importlib.metadata.distribution("medusa-cuda").entry_points:
                print(point.group, point.name, point.value)"""
        self.assertCountEqual(
            run(self.prefix / "bin/python", "-c", script).splitlines(),
            [
                "True",
                "vllm.general_plugins medusa medusa_cuda.vllm:register",
                "sglang.srt.plugins medusa medusa_cuda.sglang:register",
            ],
        )

    def test_the_command_becomes_the_program(self) -> None:
        show = "echo $$; grep SigIgn /proc/$$/status"
        command = f"{show}; exec medusa run none.medusa -- sh -c '{show}'"
        lines = run("sh", "-c", command, PATH=path_with(self.prefix)).splitlines()
        self.assertEqual(lines[2:], lines[:2])

    def test_it_has_each_of_the_emulators_libraries_once(self) -> None:
        built = [path.name for path in (BUILD / "lib/medusa/emulator").iterdir() if not path.is_symlink()]
        self.assertCountEqual(os.listdir(self.prefix / "lib/medusa/emulator"), built)

    def test_it_has_the_notice_of_each_library_that_it_carries(self) -> None:
        carried = os.listdir(self.prefix / "lib/medusa/carried")
        self.assertTrue(carried)
        for library in carried:
            package = run("dpkg-query", "--search", f"*/{library}").split(":")[0]
            self.assertEqual(
                (self.prefix / f"share/medusa/notices/{package}.txt").read_bytes(),
                Path(f"/usr/share/doc/{package}/copyright").read_bytes(),
            )

    def test_it_needs_only_common_libraries(self) -> None:
        emulator = self.prefix / "lib/medusa/emulator"
        programs = [
            *self.prefix.glob("bin/medusa*"),
            self.prefix / "lib/libmedusa.so",
            self.prefix / "lib/medusa/libmedusa-files.so",
            self.prefix / "lib/medusa/self-test",
            *emulator.glob("*.so.*"),
        ]
        for program in programs:
            for line in run("ldd", program, LD_LIBRARY_PATH=emulator).splitlines():
                if f"=> {self.prefix}/" not in line:
                    self.assertRegex(line, COMMON_LIBRARIES, program)

    @unittest.skipUnless(TORCH_PYTHON.exists(), "scripts/test torch has not set up PyTorch")
    def test_the_pytorch_sample_restores(self) -> None:
        # That environment has the checkout's package, so the wheel goes beside it and before it.
        prefix = SCRATCH / "beside-torch"
        run(TORCH_PYTHON, "-m", "pip", "install", "--no-index", "--prefix", prefix, wheel())
        (site,) = prefix.glob("lib/python3*/site-packages")
        found = run(TORCH_PYTHON, "-c", "import medusa_cuda; print(medusa_cuda.__file__)", PYTHONPATH=site)
        self.assertEqual(found, f"{site}/medusa_cuda/__init__.py\n")

        folder = shutil.copytree(TORCH_SAMPLE.parent, SCRATCH / "torch-sample")
        program = [TORCH_PYTHON, folder / TORCH_SAMPLE.name, "--plain", "--json", "--batch-sizes=1,2"]
        normal, restored = map(json.loads, starts(prefix, *program, PYTHONPATH=site))
        self.assertEqual(set(restored["restored"].values()), {True})
        tokens = [[request["tokens"] for request in start["requests"]] for start in (normal, restored)]
        self.assertTrue(tokens[0])
        self.assertEqual(tokens[1], tokens[0])


class RuntimeWheel(unittest.TestCase):
    prefix: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.prefix = new_environment("from-runtime-wheel")
        run(cls.prefix / "bin/pip", "install", "--no-index", runtime_wheel())

    def test_it_is_the_full_wheel_without_the_emulator_the_samples_and_the_evaluation(self) -> None:
        def contents(path: Path) -> dict[str, bytes]:
            with zipfile.ZipFile(path) as file:
                return {
                    re.sub(r"^medusa_cuda\w*-[\d.]+", "", name): file.read(name) for name in file.namelist()
                }

        small, full = contents(runtime_wheel()), contents(wheel())
        left_out = re.compile(r"/bin/medusa-(sample|evaluation)|/lib/medusa/(emulator|carried)/")
        self.assertEqual(
            {name for name in small if "/notices/" not in name},
            {name for name in full if "/notices/" not in name and not left_out.search(name)},
        )
        self.assertIn("data/data/share/medusa/notices/libzstd-dev.txt", small)
        self.assertEqual(small["dist-info/entry_points.txt"], full["dist-info/entry_points.txt"])

    def test_what_it_leaves_out_is_refused_with_the_remedy(self) -> None:
        for command in (
            "eval",
            "doctor --emulate",
            "doctor --self-test --emulate",
            "capture --emulate -o none.medusa -- true",
            "run none.medusa --emulate -- true",
        ):
            with self.subTest(command):
                refused = attempt(self.prefix / "bin/medusa", *command.split())
                self.assertEqual(refused.returncode, 1)
                self.assertIn("install medusa-cuda in its place", refused.stdout + refused.stderr)

    def test_its_self_test_passes_on_the_machines_driver(self) -> None:
        file = self.prefix / "self-test.json"
        command = [self.prefix / "bin/medusa", "doctor", "--self-test", f"--output={file}"]
        run(*command, LD_LIBRARY_PATH=BUILD / "lib/medusa/emulator", MEDUSA_EMULATOR_DEVICES="2")
        self.assertEqual({check["outcome"] for check in json.loads(file.read_text())["checks"]}, {"passed"})

    def test_both_wheels_together_work_as_the_full_one_and_either_can_be_kept(self) -> None:
        prefix = new_environment("both")
        pip = prefix / "bin/pip"
        for file in (wheel(), runtime_wheel()):
            run(pip, "install", "--no-index", "--no-compile", file)
        normal, restored = starts(prefix, "medusa-sample-plain", "2")
        self.assertEqual(restored, normal)

        run(pip, "uninstall", "--yes", "medusa-cuda", "medusa-cuda-runtime")
        self.assertEqual(
            [path for path in prefix.glob("**/*medusa*") if path.is_file() and path.suffix != ".medusa"], []
        )
        run(pip, "install", "--no-index", "--no-compile", runtime_wheel())
        self.assertIn(setting("CMAKE_PROJECT_VERSION"), run(prefix / "bin/medusa", "--version"))


class GitUrl(Installation):
    @classmethod
    def setUpClass(cls) -> None:
        cls.prefix = new_environment("from-git")
        source = copy_of_source("repository")
        run(cls.prefix / "bin/pip", "install", "--no-cache-dir", f"git+file://{source}", **like_the_build())
        shutil.rmtree(source)


class CMakeInstall(Installation):
    @classmethod
    def setUpClass(cls) -> None:
        run("cmake", "--install", BUILD, "--prefix", SCRATCH / "installed")
        cls.prefix = (SCRATCH / "installed").rename(SCRATCH / "moved")

    def test_a_later_version_is_refused(self) -> None:
        refused = self.configure_outside_project("too-new", "-DWANTED_VERSION=99")
        self.assertNotEqual(refused.returncode, 0)
        self.assertIn(f"version: {setting('CMAKE_PROJECT_VERSION')}", refused.stderr)

    def test_a_missing_cuda_header_is_named(self) -> None:
        hidden = [f"-DCMAKE_FIND_ROOT_PATH={SCRATCH}/nothing", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
        refused = self.configure_outside_project("no-cuda", *hidden)
        self.assertNotEqual(refused.returncode, 0)
        self.assertIn("include cuda.h, which was not found", refused.stderr)


class WithoutEvaluation(unittest.TestCase):
    def test_a_serving_image_can_delete_the_program(self) -> None:
        prefix = SCRATCH / "serving"
        run("cmake", "--install", BUILD, "--prefix", prefix)
        (prefix / "bin/medusa-evaluation").unlink()
        normal, restored = starts(prefix, "medusa-sample-plain", "2")
        self.assertEqual(restored, normal)
        refused = attempt(prefix / "bin/medusa", "eval")
        self.assertEqual(refused.returncode, 1)
        self.assertIn(f"needs the program {prefix}/bin/medusa-evaluation", refused.stderr)

    def test_the_build_can_leave_it_out(self) -> None:
        folder = SCRATCH / "no-evaluation"
        toolkit = [f"-D{name}={setting(name)}" for name in ("MEDUSA_NVCC", "MEDUSA_NCCL_ROOT")]
        run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DMEDUSA_BUILD_EVALUATION=OFF", *toolkit)
        steps = run("ninja", "-C", folder, "-t", "commands", "all")
        self.assertIn("cli/main.cpp", steps)
        self.assertNotRegex(steps, r"evaluation\.dir|medusa.evaluation")
        self.assertNotIn("MEDUSA_CHART_LIBRARY", (folder / "CMakeCache.txt").read_text())


class Presets(unittest.TestCase):
    def test_the_runtime_preset_builds_only_what_serving_needs(self) -> None:
        folder = SCRATCH / "preset"
        toolkit = [f"-D{name}={setting(name)}" for name in ("MEDUSA_NVCC", "MEDUSA_NCCL_ROOT")]
        run("cmake", "-S", ROOT, "--preset", "runtime", "-B", folder, *toolkit)
        steps = run("ninja", "-C", folder, "-t", "commands", "all")
        self.assertIn("cli/main.cpp", steps)
        self.assertNotRegex(steps, rf"{re.escape(str(ROOT))}/(emulator|evaluation|samples|tests)/")

    def test_the_small_distribution_works_as_pip_compiles_it(self) -> None:
        """Its precompiled headers and joined files bring together names that the other builds keep apart."""
        folder = SCRATCH / "precompiled"
        options = [f"-D{name}={setting(name)}" for name in ("MEDUSA_NVCC", "MEDUSA_NCCL_ROOT")]
        options += ["-DMEDUSA_PRECOMPILE_HEADERS=ON", "-DCMAKE_BUILD_TYPE=None"]  # no optimisation
        options += ["-DMEDUSA_WARNINGS_AS_ERRORS=OFF"]  # as under pip, which the preset would change
        run("cmake", "-S", ROOT, "--preset", "runtime", "-B", folder, *options)
        run("cmake", "--build", folder, CCACHE_DISABLE="1")
        emulator = BUILD / "lib/medusa/emulator"
        results = run(folder / "bin/medusa", "doctor", "--self-test", LD_LIBRARY_PATH=emulator)
        self.assertIn(" 0 failed", results)


class BareMachine(unittest.TestCase):
    def test_every_missing_package_is_named_at_once(self) -> None:
        hidden = [f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("INCLUDE", "LIBRARY")]
        folder = SCRATCH / "bare"
        refused = attempt("cmake", "-S", ROOT, "-B", folder, f"-DCMAKE_FIND_ROOT_PATH={folder}", *hidden)
        (named,) = re.findall(r"apt-get install (.*)", refused.stderr)
        self.assertLessEqual({"libfmt-dev", "libzstd-dev", "libutf8proc-dev"}, set(named.split()))
        self.assertLessEqual(set(named.split()), set((ROOT / "scripts/packages.txt").read_text().split()))

    def test_the_toolkit_is_a_build_requirement_only_where_it_is_missing(self) -> None:
        prefix = new_environment("backend")
        run(prefix / "bin/pip", "install", "scikit-build-core")
        script = f"""if True:
            import os, build_backend
            os.chdir({str(ROOT)!r})
            print(build_backend.get_requires_for_build_wheel())"""
        ask: list[str | Path] = [prefix / "bin/python", "-B", "-c", script]
        variables = {"PYTHONPATH": ROOT / "cmake", "PATH": prefix / "bin"}
        self.assertIn("cuda-toolkit[nvcc,", run(*ask, CUDA_HOME=prefix, **variables))
        self.assertNotIn("cuda-toolkit", run(*ask, CUDA_HOME=like_the_build()["CUDA_HOME"], **variables))


del Installation  # it has no installation of its own to test
