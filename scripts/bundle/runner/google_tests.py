"""Runs a GoogleTest program. After a crash or a hang, the tests that remain get a new start."""

import dataclasses
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .job import FailedError, Job, SkippedError, last_line, text_of

LISTING_SECONDS = 10


def programs_in(bundle: Path) -> dict[str, dict[str, str]]:
    """The bundle's test programs, each with the variables that it needs."""
    rows = (line.split("\t") for line in (bundle / "share/tests.txt").read_text().splitlines())
    return {name: dict(one.split("=", 1) for one in variables) for name, *variables in rows}


def _marked(mark: str, log: str) -> list[str]:
    return list(dict.fromkeys(re.findall(rf"^\[ *{mark} *\] ([^\s,]*\.[^\s,]*)", log, re.MULTILINE)))


def _list_tests(job: Job, program: Path) -> list[str]:
    """It runs even if the step has no time left, so that the report can count the tests that did not run."""
    listing = dataclasses.replace(job, deadline=time.monotonic() + LISTING_SECONDS)
    try:
        lines = listing.output_of("the program", [program, "--gtest_list_tests"]).splitlines()
    except FailedError as failure:
        if "libnccl.so.2: cannot open" in str(failure):
            raise SkippedError("this machine has no libnccl.so.2") from None
        raise
    tests, suite = [], ""
    for line in filter(str.strip, lines):
        if line.startswith(" "):
            tests.append(suite + line.split()[0])
        else:
            suite = line.split()[0]
    return tests


def _run_shard(job: Job, program: Path, tests: Sequence[str], log: Path) -> list[str]:
    """Returns its crashes and hangs.

    It names its tests. GTEST_TOTAL_SHARDS is not used, because some tests start their own program again, and
    that copy would inherit the variable and run nothing.
    """
    faults: list[str] = []
    while tests and job.has_time():
        problem = job.supervise([program, "--gtest_color=no", "--gtest_filter=" + ":".join(tests)], log=log)
        if problem is None or (problem == "ended with status 1" and "FAILED TEST" in last_line(text_of(log))):
            break
        started = [test for test in _marked("RUN", text_of(log)) if test in tests]
        faults.append(f"{started[-1] if started else 'the program'} {problem}")
        with log.open("a") as file:
            file.write(f"\n{faults[-1]}\n")
        tests = [test for test in tests if started and test not in started]
    return faults


def run_tests(job: Job, variables: Mapping[str, str], shards: int = 1) -> str:
    """Runs the program that has the step's name, in that many processes side by side."""
    job.variables |= variables
    program = job.machine.bundle / "libexec/tests" / job.name
    tests = _list_tests(job, program)
    with ThreadPoolExecutor(shards) as pool:
        running = [
            pool.submit(_run_shard, job, program, tests[number::shards], job.folder / f"shard-{number}.log")
            for number in range(shards)
        ]
    log = job.all_logs()
    faults = [fault for shard in running for fault in shard.result()] + _marked("FAILED", log)
    passed, skipped = len(_marked("OK", log)), len(_marked("SKIPPED", log))
    not_run = sorted(set(tests) - set(_marked("RUN", log)))
    job.tests_not_run = len(not_run)
    job.write_log("".join(f"not run: {test}\n" for test in not_run))

    counts = f"{passed} passed, {skipped} skipped, {len(not_run)} not run"
    if faults or not_run:
        raise FailedError("\n".join((counts, *faults)))
    if passed == 0:
        reason = re.search(r": Skipped\n(.*)", log)
        raise SkippedError(f"{skipped} skipped: {reason[1] if reason else 'no reason was given'}")
    return counts
