"""Holds the emulator to the results in gpus/, and shows on made-up results that a disagreement is found.

Usage: gpu_results_test.py BUILD_FOLDER [UNITTEST OPTIONS...]
"""

import copy
import json
import re
import sys
import tempfile
import unittest
from pathlib import Path

from gpu_results import Comparison, Results, UnusableError, compare, run_on_emulator

HERE = Path(__file__).resolve().parent
BUILD = Path(sys.argv.pop(1)).resolve()

EDGES = "Graphs.OneCallForEachEdgeRecordKeepsTheRecords"  # it observes a quirk
DEVICE = "Contexts.TheDeviceDescribesItself"
IN_CHILD = "EntryPoints.OnlyLookupsAndNamesWorkBeforeInit"


class RealGpus(unittest.TestCase):
    def test_the_emulator_agrees_with_each(self) -> None:
        paths = sorted((HERE / "gpus").glob("*.json"))
        if not paths:
            self.skipTest("no GPU's results are in tests/contract/gpus")
        for path in paths:
            with self.subTest(path.name):
                comparison = compare(path, BUILD)
                print(
                    f"{path.name}: {len(comparison.compared)} tests compared; left out: {comparison.left_out}"
                )
                self.assertFalse(comparison.disagreements, "\n" + "\n".join(comparison.disagreements))


class Quirks(unittest.TestCase):
    def test_a_contract_test_tells_whether_the_driver_has_each(self) -> None:
        table = (HERE.parent.parent / "emulator/driver/quirks.def").read_text()
        names = re.findall(r'^QUIRK\(\w+,\s+"(.+)"', table, re.MULTILINE)
        self.assertTrue(names)
        tests = ["*"]
        for on, setting in ((True, "all"), (False, "-all")):
            settings = {"MEDUSA_EMULATOR_QUIRKS": setting, "MEDUSA_EMULATOR_DEVICES": "2"}
            results = run_on_emulator(BUILD, tests, settings)["tests"]
            seen = {name: one for test in results.values() for name, one in test.get("quirks", {}).items()}
            self.assertEqual(seen, dict.fromkeys(names, on))
            self.assertEqual(
                [name for name, test in results.items() if test["outcome"] == "failed"], [], setting
            )
            tests = [name for name, test in results.items() if "quirks" in test]


class MadeUpGpus(unittest.TestCase):
    """The emulator's own results, changed in temporary files."""

    emulated: Results

    @classmethod
    def setUpClass(cls) -> None:
        model = {"MEDUSA_EMULATOR_NAME": "Made up", "MEDUSA_EMULATOR_COMPUTE_CAPABILITY": "10.3"}
        cls.emulated = run_on_emulator(BUILD, [EDGES, DEVICE, IN_CHILD], model)

    def setUp(self) -> None:
        self.results = copy.deepcopy(self.emulated)
        self.results["machine"]["emulated"] = False
        self.tests = self.results["tests"]

    def compare(self, text: str | None = None) -> Comparison:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "gpu.json")
            path.write_text(json.dumps(self.results) if text is None else text)
            return compare(path, BUILD)

    def test_the_results_name_the_machine_and_hold_a_childs_observations(self) -> None:
        self.assertEqual(self.results["machine"]["gpu"], "Made up")
        self.assertRegex(self.results["machine"]["driver"], r"^\d+\.\d+")
        self.assertEqual(self.tests[IN_CHILD]["observations"], {"driver's CUDA version": "13000"})

    def test_the_emulators_own_results_are_refused(self) -> None:
        with self.assertRaisesRegex(UnusableError, "written on the emulator"):
            self.compare(json.dumps(self.emulated))

    def test_gpus_that_disagree_about_a_quirk_are_both_matched(self) -> None:
        for seen in (True, False):
            self.tests[EDGES]["quirks"]["first-edge-record"] = seen
            self.assertEqual(self.compare(), Comparison(compared=list(self.tests)))

    def test_another_answer_or_outcome_is_a_disagreement(self) -> None:
        self.tests[DEVICE]["observations"]["compute capability"] = "7"
        self.tests[IN_CHILD]["outcome"] = "failed"
        self.assertEqual(
            self.compare().disagreements,
            [
                f"{DEVICE}: compute capability: '7' on the GPU, and '103' on the emulator",
                f"{IN_CHILD}: it failed on the GPU, and passed on the emulator",
            ],
        )

    def test_a_quirk_that_the_emulator_lacks_is_named(self) -> None:
        self.tests[EDGES]["quirks"]["unheard-of"] = True
        with self.assertRaisesRegex(UnusableError, "unheard-of"):
            self.compare()

    def test_notes_and_undecided_or_removed_tests_are_left_out(self) -> None:
        self.tests[DEVICE]["notes"] = {"an address": "0x302000000"}
        self.tests[EDGES]["outcome"] = "skipped"
        self.tests[IN_CHILD]["outcome"] = "unfinished"
        self.tests["Removed.Test"] = {"outcome": "failed"}
        self.assertEqual(self.compare(), Comparison([DEVICE], [IN_CHILD, EDGES, "Removed.Test"]))
        del self.tests[DEVICE]
        with self.assertRaisesRegex(UnusableError, "none of the tests"):
            self.compare()

    def test_a_damaged_file_is_refused(self) -> None:
        whole = json.dumps(self.results)
        for text in (
            "",
            whole[:-9],
            "[]",
            whole.replace("passed", "fine"),
            whole.replace('"emulated"', '"other"'),
        ):
            with self.subTest(text), self.assertRaisesRegex(UnusableError, "gpu.json is not"):
                self.compare(text)


if __name__ == "__main__":
    unittest.main()
