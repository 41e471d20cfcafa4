"""Tests `medusa doctor --self-test` on the emulator. Usage: self_test_test.py BUILD PTXAS [TEST...]."""

import json
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(sys.argv[1]).resolve()
PTXAS = sys.argv[2]
HOST = socket.gethostname()
USER = pwd.getpwuid(os.geteuid()).pw_name
NEED_TWO_GPUS = {"peer-mappings", "two-gpus", "nccl-calls"}


@dataclass
class Run:
    status: int
    out: str
    err: str
    text: str  # of the file for bug reports

    @property
    def report(self) -> Any:
        return json.loads(self.text)

    def checks(self, outcome: str) -> dict[str, Any]:
        """The checks with this outcome, without those of plain `medusa doctor` that passed."""
        return {
            check["name"]: check
            for check in self.report["checks"]
            if check["outcome"] == outcome and (check["group"], outcome) != ("doctor", "passed")
        }


class SelfTest(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory(prefix="medusa-self-test-")
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name).resolve()
        self.temporary = self.folder / "temporary files"
        self.temporary.mkdir()
        self.file = self.folder / "medusa-self-test.json"
        self.medusa = BUILD / "bin/medusa"

    def start(self, *options: str, **variables: str) -> subprocess.Popen[str]:
        # MEDUSA_RANGE_* stay, since ThreadSanitizer needs them.
        inherited = {k: v for k, v in os.environ.items() if not re.match("MEDUSA_(?!RANGE)|LD_|CUDA_", k)}
        return subprocess.Popen(
            [self.medusa, "doctor", *options],
            env=inherited | {"TMPDIR": str(self.temporary)} | variables,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process: subprocess.Popen[str]) -> Run:
        out, err = process.communicate(timeout=600)
        self.assertEqual([p.name for p in self.temporary.iterdir() if "medusa-links" not in p.name], [])
        return Run(process.returncode, out, err, self.file.read_text() if self.file.exists() else "")

    def doctor(self, *options: str, **variables: str) -> Run:
        self.file.unlink(missing_ok=True)
        return self.finish(self.start(*options, **variables))

    def emulated(self, *options: str, **variables: str) -> Run:
        run = self.doctor("--self-test", "--emulate", *options, **variables)
        self.assert_private(run)
        return run

    def assert_private(self, run: Run, *secrets: str) -> None:
        self.assertNotIn("/", run.text)
        # A machine may be named like one of the file's own words, such as "medusa".
        details = " ".join(f"{c.get('detail', '')} {c.get('log', '')}" for c in run.report["checks"])
        for name in (HOST, USER):
            self.assertNotRegex(details, rf"\b{re.escape(name)}\b")
        for secret in (self.folder.name, *secrets):
            self.assertNotIn(secret, run.text)

    def assert_outcomes(self, run: Run, failed: dict[str, str], passed: set[str]) -> None:
        """`failed` maps each check that must fail to a part of its cause."""
        self.assertEqual(
            (set(run.checks("failed")), set(run.checks("passed"))), (set(failed), passed), run.out
        )
        self.assertEqual(run.status, 1 if failed else 0)
        self.assertTrue(run.report["complete"])
        for name, check in run.checks("failed").items():
            line = rf"(?m)^FAILED {name} +This affects {re.escape(check['affects'])}\. Cause: .*"
            self.assertRegex(run.out, line + re.escape(failed[name]))
            self.assertGreater(len(check["affects"]), 10)
            self.assertTrue(check["detail"])

    def install(self, name: str, program: str | None = None) -> Path:
        """Copies the installation, with a shell script as the self-test's program if one is given."""
        prefix = self.folder / name
        (prefix / "bin").mkdir(parents=True)
        (prefix / "lib/medusa").mkdir(parents=True)
        self.medusa = Path(shutil.copy(BUILD / "bin/medusa", prefix / "bin"))
        for path in ("lib/libmedusa.so", "lib/medusa/emulator"):
            (prefix / path).symlink_to(BUILD / path)
        script = prefix / "lib/medusa/self-test"
        if program is not None:
            script.write_text(f"""#!/bin/sh
                say() {{ printf 'self-test\\t%s\\t%s\\t%b\\n' "$1" "$2" "$3"; }}
                if [ "$1" = list ]; then
                  for name in a b c; do say listed $name 'contract\\tsomething that matters'; done
                  exit
                fi
                shift
                {program}""")
            script.chmod(0o755)
        return prefix


class OnASoundDriver(SelfTest):
    def test_with_one_gpu_it_passes_and_skips_what_needs_two(self) -> None:
        run = self.emulated()
        self.assertEqual((run.status, run.err), (0, ""), run.out)
        skipped = {name: check["detail"] for name, check in run.checks("skipped").items()}
        self.assertEqual(skipped, dict.fromkeys(NEED_TWO_GPUS, "it needs two GPUs"))
        groups = {check["group"] for check in run.checks("passed").values()}
        self.assertEqual(groups, {"contract", "stages", "ranks", "unstaged"})
        *lines, summary = run.out.splitlines()
        self.assertEqual(len(lines), len(run.report["checks"]))
        for line, check in zip(lines, run.report["checks"], strict=True):
            self.assertRegex(line, rf"^{'ok' if check['outcome'] == 'passed' else 'skip'} +{check['name']}\b")
        self.assertRegex(
            summary, rf"^{len(lines) - 3} passed, 3 skipped and 0 failed.*emulated.*{self.file.name}$"
        )
        self.assertTrue(run.report["emulated"])
        self.assertIn("sm_90", run.report["machine"]["GPU 0"])
        self.assertEqual(sorted(self.folder.iterdir()), [self.file, self.temporary])

    def test_with_two_untidy_gpus_and_every_quirk_it_skips_nothing(self) -> None:
        run = self.emulated(
            MEDUSA_EMULATOR_DEVICES="2", MEDUSA_EMULATOR_UNTIDY="1", MEDUSA_EMULATOR_QUIRKS="all"
        )
        self.assertEqual((run.status, run.checks("skipped")), (0, {}), run.out + run.err)
        self.assertLessEqual(NEED_TWO_GPUS, set(run.checks("passed")))

    def test_the_checks_see_only_the_first_two_visible_gpus(self) -> None:
        self.install("scripted", 'say began $1; say passed $1 "$CUDA_VISIBLE_DEVICES"')
        for visible, seen in [(None, "0,1"), ("3", "3"), ("3,1", "3,1"), ("3,1,0,2", "3,1")]:
            variables = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
            run = self.emulated("--only=a", MEDUSA_EMULATOR_DEVICES="4", **variables)
            self.assertRegex(run.out, rf"(?m)^ok +a +{seen}$")

    def test_an_old_gpu_and_driver_skip_what_they_lack(self) -> None:
        run = self.emulated(MEDUSA_EMULATOR_COMPUTE_CAPABILITY="8.0", MEDUSA_EMULATOR_DRIVER_VERSION="12050")
        self.assertEqual(run.status, 0, run.out + run.err)
        self.assertEqual(
            set(run.checks("skipped")) - NEED_TWO_GPUS,
            {
                "tensor-map-address",
                "edge-data",
                "clusters",
                "programmatic-edges",
                "tensor-maps",
                "fatbin-libraries",
            },
        )

    def test_nvidias_assembler_takes_the_kernels_at_the_old_version_that_they_declare(self) -> None:
        source = (ROOT / "self_test/images.cpp").read_text()
        compiled = (BUILD / "generated/self_test_ptx.ptx").read_text()
        header = re.findall(r'"(\.version .*?)\{\}', source)[0].replace("\\n", "\n")
        (clusters,) = re.findall(r'R"\((.*?)\)";', source, re.DOTALL)
        for text in (header + compiled[compiled.index(".address_size") :], clusters):
            (self.folder / "kernels.ptx").write_text(text)
            subprocess.run([PTXAS, "-arch=sm_90", "kernels.ptx"], cwd=self.folder, check=True)

    def test_variables_that_are_meant_for_the_engine_change_nothing(self) -> None:
        archive = self.folder / "model.medusa"
        archive.write_text("kept")
        run = self.emulated(
            "--only=fills",
            MEDUSA_OUTPUT=str(archive),
            MEDUSA_ARCHIVE=str(archive),
            MEDUSA_REPORT=str(archive),
            MEDUSA_PROBE=f"rm {archive}",
            MEDUSA_DISABLE="1",
        )
        self.assert_outcomes(run, {}, {"fills"})
        self.assertEqual(archive.read_text(), "kept")


class OnAFaultyDriver(SelfTest):
    def expect(self, fault: str, failed: dict[str, str], passed: set[str], *options: str) -> None:
        variable = "MEDUSA_EMULATOR_BREAK" if ":" in fault else "MEDUSA_EMULATOR_MISBEHAVE"
        with self.subTest(fault):
            run = self.emulated("--only=" + ",".join([*failed, *passed]), *options, **{variable: fault})
            self.assert_outcomes(run, failed, passed)

    def test_graphs_that_are_built_wrongly_fail_the_checks_that_they_affect(self) -> None:
        unsaved = "capture did not save its stage"
        self.expect(
            "stale-argument",
            {"node-rewriting": "gave 32, and not 34", "graphs-of-one-shape": unsaved},
            {"node-order", "copies"},
        )
        self.expect(
            "dropped-node",
            {
                "node-order": "gave 12, and not 123",
                "kernel-arguments": unsaved,
                "unmodified-program": "another result",
            },
            {"transfer-getters", "fills"},
        )
        self.expect("lost-node", {"node-order": "does not list", "branches": unsaved}, {"fills"})
        self.expect("no-memory", {"ptx-libraries": "CUDA_ERROR_OUT_OF_MEMORY"}, {"fills"})

    def test_calls_that_do_nothing_fail_the_checks_that_they_affect(self) -> None:
        self.expect(
            "ignore:cuGraphKernelNodeSetAttribute",
            {"attribute-getters": "does not keep the priority", "clusters": "", "launch-attributes": ""},
            {"kernel-getters", "kernel-arguments"},
        )
        self.expect(
            "ignore:cuGraphAddDependencies",
            {"edge-data": "loses its data", "programmatic-edges": ""},
            {"transfer-getters"},
        )

    def test_a_call_that_fails_is_named(self) -> None:
        self.expect(
            "fail:cuMemImportFromShareableHandle",
            {
                "exported-memory": "cuMemImportFromShareableHandle returned",
                "peer-buffers": "CUDA_ERROR_UNKNOWN",
            },
            {"registered-memory", "copies"},
        )

    def test_a_crash_hides_no_other_check(self) -> None:
        crashed = "was killed by signal 6"
        self.expect(
            "crash:cuFuncGetParamInfo", {"parameter-layout": crashed}, {"entry-points", "kernel-names"}
        )
        self.expect("crash:cuGraphAddChildGraphNode", {"child-graphs": crashed}, {"fills", "event-nodes"})
        # Only a restore makes this call.
        self.expect("crash:cuGraphAddEventWaitNode", {"event-nodes": crashed}, {"fills", "clusters"})

    def test_a_crash_in_the_first_look_at_the_driver_loses_neither_the_machine_nor_the_checks(self) -> None:
        run = self.emulated("--only=node-order", MEDUSA_EMULATOR_BREAK="crash:cuMemCreate")
        self.assert_outcomes(run, {"doctor": "signal 6"}, {"node-order"})
        self.assertLessEqual({"driver", "GPU 0"}, set(run.report["machine"]))

    def test_a_hang_hides_no_other_check(self) -> None:
        failed = {"parameter-layout": "made no progress for 4 s"}
        self.expect("hang:cuFuncGetParamInfo", failed, {"entry-points", "kernel-names"}, "--timeout=4")

    def test_a_crash_before_any_check_fails_them_all(self) -> None:
        self.expect(
            "crash:cuModuleLoadData", dict.fromkeys(["node-order", "fills", "copies"], "signal 6"), set()
        )

    def test_a_failure_that_shows_only_beside_other_checks_still_counts(self) -> None:
        self.install(
            "scripted",
            """for name; do
                 say began $name
                 [ $name = b ] && [ $# = 3 ] && say failed b 'it went wrong' && exit 1
                 say passed $name
               done""",
        )
        self.assert_outcomes(self.emulated(), {"b": "together with other checks"}, {"a", "c"})

    def test_a_crash_after_the_last_check_counts(self) -> None:
        self.install(
            "scripted", "for name; do say began $name; say passed $name; done; [ $name != c ] || exit 3"
        )
        self.assert_outcomes(self.emulated(), {"c": "exited with status 3"}, {"a", "b"})


class TheFile(SelfTest):
    def test_it_holds_nothing_private_from_a_failed_check(self) -> None:
        prefix = self.install(
            "John Quincy Doe/medusa",
            f"""say began $1
                echo "a library's line: Confidential at 192.0.2.7" >&2
                echo "medusa: the log names {HOST}, {USER}, $0 and $API_KEY" >&2
                paths="$0, (/srv/Hidden/x), ./Relative/y,"
                say failed $1 "on {HOST.upper()} as {USER}: $paths key=$API_KEY; $MODEL. End"
                exit 1""",
        )
        variables = {"API_KEY": "hunter2", "MODEL": "Unreleased model", "LD_LIBRARY_PATH": str(prefix)}
        run = self.emulated("--only=a", **variables)
        secrets = ("Quincy", "Hidden", "Relative", "hunter2", "Unreleased", "Confidential", "192.0.2.7")
        for secret in secrets:
            self.assertIn(secret, run.out + run.err)
        self.assert_private(run, *secrets)
        failed = run.checks("failed")["a"]
        self.assertRegex(
            failed["detail"], r"on <\w+> as <\w+>: <path> <path> <path> key=<value>; <value>\. End$"
        )
        self.assertRegex(failed["log"][0], r"^the log names <\w+>, <\w+>, <path> and <value>$")
        self.assertIn("LD_LIBRARY_PATH", run.report["machine"]["variables_set"])

    def test_it_holds_no_value_that_medusas_own_messages_repeat(self) -> None:
        for name, value, shown in [
            ("MEDUSA_RANGE_BASE", "Qz", "Qz"),
            ("MEDUSA_RANGE_SIZE", 'odd "Quoted\n' + "text " * 100, "Quoted"),
            ("MEDUSA_RANGE_BASE", "124T", "0x7c00"),  # with 4T, the range takes in the stack
            ("MEDUSA_EMULATOR_NAME", "Prototype 9", "Prototype"),
        ]:
            with self.subTest(name):
                run = self.emulated(
                    "--only=fixed-addresses,fills", **{"MEDUSA_RANGE_SIZE": "4T", name: value}
                )
                self.assertIn(shown, run.out)
                self.assert_private(run, shown)

    def test_it_holds_no_path_of_an_incomplete_installation(self) -> None:
        prefix = self.install("John Quincy Doe", "say began $1; say passed $1")
        (prefix / "lib/libmedusa.so").unlink()
        run = self.emulated("--only=a")
        self.assert_outcomes(run, {"library": "Quincy"}, {"a"})
        self.assert_private(run, "Quincy")

    def test_it_goes_where_it_is_asked_to_and_replaces_a_longer_one(self) -> None:
        other = self.folder / "other.json"
        other.write_text("x" * 100_000)
        run = self.doctor("--self-test", "--emulate", "--only=node-order", "-o", str(other))
        self.assertEqual((run.status, run.text), (0, ""))
        self.assertEqual(json.loads(other.read_text())["failed"], 0)

    def test_an_interrupted_run_says_that_it_is_not_complete(self) -> None:
        self.install("scripted", f"touch {self.folder}/running; sleep 600")
        process = self.start("--self-test", "--emulate", "--timeout=600")
        while not (self.folder / "running").exists() and process.poll() is None:
            time.sleep(0.02)
        process.terminate()
        run = self.finish(process)
        self.assertEqual((run.status, run.report["complete"]), (-signal.SIGTERM, False))


class Errors(SelfTest):
    def test_without_a_driver_or_a_gpu_it_says_what_to_do(self) -> None:
        drivers = self.folder / "Private drivers"
        drivers.mkdir()
        (drivers / "libcuda.so.1").write_text("not a library")
        no_gpu = {"LD_LIBRARY_PATH": str(BUILD / "lib/medusa/emulator"), "MEDUSA_EMULATOR_DEVICES": "0"}
        for variables, cause in [
            ({"LD_LIBRARY_PATH": str(drivers)}, "Install NVIDIA's"),
            (no_gpu, "finds no GPU"),
        ]:
            run = self.doctor("--self-test", **variables)
            self.assertEqual((run.status, run.report["complete"]), (1, False))
            self.assertRegex(run.out, f"FAILED driver .*{cause}")
            self.assertIn("needs a GPU and NVIDIA's driver. Without them, add --emulate", run.err)
            self.assert_private(run, "Private")

    def test_a_mistake_is_named(self) -> None:
        for options, status, message in [
            (["--only=fills"], 2, "--only needs --self-test"),
            (["-o", "file"], 2, "--output needs --self-test"),
            (["--self-test", "--timeout=0"], 2, "seconds above 0"),
            (["--self-test", "--only=fills,fils"], 1, '"fils", which is not a check. The checks are fixed-'),
            (["--self-test", "-o", "absent/file"], 1, "absent/file"),
            (["--self-test", "-o", "absent/file"], 1, "give -o a file that it can write"),
        ]:
            run = self.doctor("--emulate", *options)
            self.assertEqual(run.status, status, options)
            self.assertIn(message, run.err)

    def test_a_missing_program_is_named(self) -> None:
        prefix = self.install("incomplete")
        run = self.emulated()
        self.assertEqual(run.status, 1)
        self.assertIn(f"incomplete: {prefix}/lib/medusa/self-test", run.err)

    def test_the_emulator_refuses_to_break_what_it_does_not_know(self) -> None:
        for value, message in [("crash:cuNothing", "no function"), ("melt:cuInit", "must be ignore")]:
            run = self.doctor("--emulate", MEDUSA_EMULATOR_BREAK=value)
            self.assertEqual(run.status, 1)
            self.assertIn(message, run.err)


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *sys.argv[3:]])
