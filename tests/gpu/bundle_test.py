"""The GPU bundle's runner, on a bundle of programs that fail, die and hang. Usage: bundle_test.py BUILD."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path

BUILD = Path(sys.argv.pop(1)).resolve()
SCRIPTS = Path(__file__).resolve().parents[2] / "scripts/bundle"
sys.path.insert(0, str(SCRIPTS))

from runner import parts, schedule  # noqa: E402

# The sample reports what the variables say. A start without Medusa's calls loads in 10 s.
SAMPLE = """
import json, os, sys
given = os.environ.get if "medusa" in sys.argv else lambda name, default: default
first = {"tokens": [[1, int(given("TOKEN", 2))]], "seconds": 1 + float(given("PUT_OFF", 0))}
print(json.dumps({
    "device": os.environ.get("DEVICE", "a scripted GPU"), "pytorch": "0", "model": "none", "cache_length": 1,
    "restored": {str(stage): stage >= int(given("RAN", 0)) for stage in range(3)},
    "seconds": {"loading": 3 if "medusa" in sys.argv else 10}, "requests": [first, first | {"seconds": 1}]}))
"""
WORKLOAD = """
import json, os, sys
bits = os.environ.get("BITS", "same") if "RESTORED" in os.environ else "same"
result = {"device": "a scripted GPU", "pytorch": "0", "outputs": {"graph/1": bits}}
print("result", json.dumps({"checked": "it compiles"} if "--rehearse" in sys.argv else result))
sys.exit(os.environ.get("BROKEN"))
"""
# It saves two stages, except the one that ALWAYS_RUNS names.
MEDUSA = """#!/usr/bin/env python3
import json, os, sys
words = sys.argv[1:]
saved = {name: name != os.environ.get("ALWAYS_RUNS") for name in ("first", "second")}
stages = [
    {"name": name, "saved": one, "outcome": "restored" if one else "always_runs", "message": "it differs"}
    for name, one in saved.items()
]
if words[0] == "inspect":
    names = "starts answers harmless_bytes noisy_bytes repaired_bytes noisy_answers".split()
    sys.exit(print(json.dumps({"ranks": [{"stages": stages}], "evidence": dict.fromkeys(names, 2)})))
if "--report" in words:
    with open(words[words.index("--report") + 1], "w") as report:
        json.dump({"ranks": [{"stages": stages}]}, report)
    os.environ["RESTORED"] = "1"
command = words[words.index("--") + 1 :]
os.execv(command[0], command)
"""


def wait_until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)


def has_ended(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


class Bundle(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        shutil.copytree(SCRIPTS / "runner", self.folder / "share/runner")
        shutil.copy(SCRIPTS / "run", self.folder)
        self.write("share/commit.txt", "none\n")
        self.write("share/tests.txt", "missing\n")
        self.add_faulty_program("faulty")

    def write(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open("a") as file:
            file.write(text)
        (self.folder / name).chmod(0o700)

    def add_faulty_program(self, name: str) -> None:
        (self.folder / "libexec/tests").mkdir(parents=True, exist_ok=True)
        (self.folder / "libexec/tests" / name).symlink_to(BUILD / "libexec/faulty_program")
        self.write("share/tests.txt", f"{name}\tFROM_THE_LIST=a b\n")

    def start(
        self, *options: str | Path, is_emulated: bool = True, **variables: str
    ) -> subprocess.Popen[str]:
        command = [self.folder / "run", "--report", self.folder / "report", *["--emulate"] * is_emulated]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([*command, *options], env=os.environ | variables, text=True, **pipes)

    def expect(self, status: int, *options: str | Path, **more: str | bool) -> str:
        """Returns what the run printed."""
        with self.start(*options, **more) as process:
            printed = process.communicate()[0]
        self.assertEqual(process.returncode, status, printed)
        return printed

    def assert_reported(self, *patterns: str) -> None:
        for pattern in patterns:
            self.assertRegex((self.folder / "report").read_text(), pattern)


class Steps(Bundle):
    def test_it_carries_on_past_a_missing_program_a_failure_and_a_death(self) -> None:
        self.expect(1, "--only", "missing|faulty|timings")
        self.assert_reported(
            "EMULATED",
            "3 of 3 steps FAILED",
            "the program could not be started: No such file",
            r"FAILED +faulty +\d+ s  2 passed, 1 skipped, 0 not run\n"
            r" +faulty.dies ended with status 137\n +faulty.fails\n",
            "on purpose",
        )

    def test_a_step_that_hangs_leaves_no_server_and_time_for_the_next(self) -> None:
        self.add_faulty_program("rank_starts_test")
        server = self.folder / "server"
        self.write("bin/medusa", f"#!/bin/sh\nsetsid sleep 600 &\necho $! >{server}\nwait\n")
        self.expect(1, "--only", "two_ranks_custom|rank_starts_test", "--seconds", "8")
        self.assert_reported("two_ranks_custom .* capture ran out of time", "rank_starts_test .* 2 passed")
        wait_until(lambda: has_ended(int(server.read_text())))

    def test_tests_that_had_no_time_are_counted(self) -> None:
        self.write(
            "libexec/tests/slow", '#!/bin/sh\n[ $1 = --gtest_list_tests ] || sleep 600\necho "a.\n  b"'
        )
        self.write("share/tests.txt", "slow\n")
        self.expect(1, "--only", "slow", "--seconds", "1")
        self.assert_reported("0 passed, 0 skipped, 1 not run", "1 of their tests did not run", "not run: a.b")

    def test_shards_run_each_test_once(self) -> None:
        self.add_faulty_program("starts_test")
        self.expect(1, "--only", "^starts_test")
        self.assert_reported("2 passed, 1 skipped, 0 not run", "-- shard-1.log")
        begun = re.findall(r"\[ RUN +\] (.*)", (self.folder / "report").read_text())
        self.assertEqual((len(begun), len(set(begun))), (5, 5))

    def test_an_interrupted_run_writes_its_report_and_leaves_no_process(self) -> None:
        child = self.folder / "child"
        with self.start("--only", "doctor|faulty", HANG=str(child)) as process:
            wait_until(lambda: child.exists() and child.read_text())
            self.assert_reported("The run has not ended", "FAILED +doctor")
            process.send_signal(signal.SIGTERM)
            process.communicate()
        self.assertEqual(process.returncode, 1)
        self.assert_reported("The run was interrupted", "faulty.hangs was interrupted")
        wait_until(lambda: has_ended(int(child.read_text())))

    def test_the_contract_programs_share_a_new_file_of_observations(self) -> None:
        for name in ("contract_test", "nccl_contract_test"):
            self.write("share/tests.txt", f"{name}\n")
            self.write(
                f"libexec/tests/{name}",
                '#!/bin/sh\n[ $1 = --gtest_list_tests ] && echo "a.\n  b" && exit\n'
                f'echo "[ RUN ] a.b\n[ OK ] a.b"\necho {name} $MEDUSA_EMULATOR_DEVICES$MEDUSA_STRICT '
                '>>"$MEDUSA_CONTRACT_RESULTS"\n',
            )
        self.write("named.json", "from another machine\n")
        for name, options in (("report-contract.json", ()), ("named.json", ("--observations",))):
            named = [*options, self.folder / name] if options else []
            self.expect(0, "--only", "contract", *named, MEDUSA_EMULATOR_DEVICES="2", MEDUSA_STRICT="1")
            self.assertEqual((self.folder / name).read_text(), "contract_test 2\nnccl_contract_test 2\n")

    def test_without_pytorch_its_steps_are_skipped_and_not_passed(self) -> None:
        self.write("share/tests/torch/test_guest.py", "")
        self.expect(0, "--only", "bf16", "--python", "false", is_emulated=False)
        self.expect(0, "--only", "torch|bf16|vllm", "--python", "false")
        self.assert_reported(
            "skipped +torch_decode .* has no PyTorch that works here",
            "skipped +torch_tests_guest ",
            r"No step failed \(0 passed, 6 skipped\)",
        )

    def test_bad_options_are_refused(self) -> None:
        for options, message in (
            (("--python", "absent"), "--python: it names no program"),
            (("--seconds", "soon"), "--seconds: it must be a whole number"),
            (("--only",), "--only: expected one argument"),
            (("--only", "("), "is not a regular expression"),
            (("--part", "typo"), "--part: invalid choice"),
            (("--report", self.folder / "absent/report"), "cannot write the report"),
            (("--observations", self.folder), "cannot write the observations"),
        ):
            self.assertIn(message, self.expect(2, *options))
        self.assertIn("No step's name matches typo", self.expect(1, "--only", "typo"))


class Time(Bundle):
    def test_every_part_ends_within_eight_minutes_and_reaches_its_last_step(self) -> None:
        self.assertLessEqual(schedule.PART_SECONDS, 8 * 60 - 30)
        for part in parts.all_parts(self.folder):
            self.assertLessEqual(part.seconds, schedule.PART_SECONDS, part.name)

    def test_a_part_is_stopped_at_its_limit(self) -> None:
        self.write("share/runner/schedule.py", "PART_SECONDS = 1\n")
        self.write("bin/medusa", "#!/bin/sh\nexec sleep 600\n")
        self.expect(1, "--part", "driver", "--part", "ranks")
        self.assert_reported("doctor .* ran out of time", "two_ranks_nccl .* ran out of time")

    def test_a_task_gets_what_later_ones_do_not_need(self) -> None:
        for seconds, expected in ((1000, [700, 800, 1000]), (200, [50, 200 / 3, 200])):
            now = time.monotonic()
            for deadline, wanted in zip(
                schedule.deadlines([100, 100, 200], now + seconds), expected, strict=True
            ):
                self.assertAlmostEqual(deadline - now, wanted, delta=5)


class WithPyTorch(Bundle):
    def setUp(self) -> None:
        super().setUp()
        self.write("share/samples/torch/decode.py", SAMPLE)
        self.write("share/tests/gpu/workloads/main.py", WORKLOAD)
        self.write("share/python/torch.py", "import torch\nones = add = item = lambda *_, **__: torch\n")
        self.write("share/python/pytest.py", "")
        self.write("share/python/transformers.py", "raise ImportError('on purpose')\n")
        self.write("bin/medusa", MEDUSA)

    def test_a_pytorch_that_crashes_fails_its_step_and_is_tried_again(self) -> None:
        crashed = str(self.folder / "crashed")
        self.write(
            "share/python/torch.py",
            f"import os\nif not os.path.exists({crashed!r}):\n"
            f"    os.mkdir({crashed!r})\n    os.kill(os.getpid(), 9)\n",
        )
        self.expect(1, "--only", "flash|torch_decode", is_emulated=False)
        self.assert_reported("FAILED +flash.* ended with status 137", "passed +torch_decode")

    def test_a_pytorch_that_hangs_fails_its_step(self) -> None:
        self.write("share/python/torch.py", "import time\ntime.sleep(600)\n")
        self.expect(1, "--only", "flash", "--seconds", "1", is_emulated=False)
        self.assert_reported("FAILED +flash.* ran out of time")

    def test_a_pytorch_that_raises_is_skipped_only_on_the_emulator(self) -> None:
        self.write("share/python/torch.py", "raise RuntimeError('the GPU is busy')\n")
        self.expect(1, "--only", "flash", is_emulated=False)
        self.assert_reported("FAILED +flash.* the GPU is busy")
        self.expect(0, "--only", "flash")
        self.assert_reported("skipped +flash.* the GPU is busy")

    def test_loading_is_judged_with_what_it_puts_off_and_only_on_a_gpu(self) -> None:
        self.expect(0, "--part", "decode", PUT_OFF="0.5")
        self.assert_reported("65.0% shorter than sync. .* is met", "measured on a scripted GPU, .* --plain")
        self.expect(0, "--part", "decode", PUT_OFF="1.5")
        self.assert_reported("55.0% shorter .* is MISSED")
        self.expect(0, "--part", "decode", DEVICE="an emulated GPU")
        self.assert_reported("not judged on the emulator")

    def test_other_tokens_and_stages_that_ran_fail_the_modes(self) -> None:
        self.expect(1, "--part", "decode", TOKEN="3")
        self.assert_reported("FAILED .* with_cuda_graph gave other tokens than sync")
        self.expect(1, "--part", "decode", RAN="2")
        self.assert_reported("FAILED .* 2 stages were not restored")

    def test_a_program_with_no_medusa_calls_is_compared_with_its_normal_starts(self) -> None:
        self.expect(0, "--only", "torch_no_medusa_calls", ALWAYS_RUNS="first")
        self.assert_reported("loading is 0.0% shorter.* differ by up to 0.0%", "got 1 of 2 graphs prepared")

    def test_a_false_alarm_fails_a_workload_unless_a_cold_first_stage_has_it(self) -> None:
        self.expect(1, "--only", "bf16", ALWAYS_RUNS="first")
        self.assert_reported(
            "FAILED +bf16_products .* stage first was not restored: it differs",
            "passed +bf16_products_cold .* 1 of 2 stages restored.* the first always runs: it differs",
        )
        self.expect(1, "--only", "bf16_products_cold", ALWAYS_RUNS="second")
        self.assert_reported("stage second was not restored")

    def test_other_bits_or_a_missing_feature_fail_a_workload(self) -> None:
        self.expect(1, "--only", "flash", BITS="other")
        self.assert_reported("computed other bits for graph/1")
        self.expect(1, "--only", "programmatic")
        self.assert_reported("have no programmatic edge")

    def test_a_rehearsal_can_fail_and_cannot_pass(self) -> None:
        self.expect(0, "--only", "tensor_maps")
        self.assert_reported("skipped +triton_tensor_maps .* only checked that it compiles", "0 passed")
        self.expect(1, "--only", "tensor_maps", BROKEN="no such instruction")
        self.assert_reported("the rehearsal ended with status 1: no such instruction")

    def test_volumes_that_are_incomplete_damaged_or_mixed_are_named(self) -> None:
        def expect_failure(message: str) -> None:
            self.expect(1, "--part", "vllm", "--vllm", self.folder / "volumes", is_emulated=False)
            self.assert_reported(f"FAILED +vllm_serve .*{message}")

        self.write("volumes/1-of-2", "")
        expect_failure("lacks these volumes: 2-of-2")
        self.write("volumes/2-of-2", "not an archive")
        expect_failure("unpacking vLLM's volumes ended with status")
        self.write("volumes/1-of-3", "")
        expect_failure("volumes from several runs")


if __name__ == "__main__":
    unittest.main()
