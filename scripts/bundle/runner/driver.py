"""The steps that ask whether the driver behaves as Medusa assumes."""

import functools
from collections.abc import Mapping
from pathlib import Path

from .google_tests import run_tests
from .job import FailedError, Job, text_of


def doctor(job: Job) -> str:
    if problem := job.supervise([job.machine.medusa, "doctor"]):
        raise FailedError(problem)
    return ""


def self_test(job: Job) -> str:
    results = job.machine.beside_report("-self-test.json")
    options = ["--self-test", "-o", str(results)] + ["--emulate"] * job.machine.is_emulated
    problem = job.supervise([job.machine.medusa, "doctor", *options])
    lines = text_of(job.log).splitlines()
    if problem:
        raise FailedError("\n".join((problem, *(line for line in lines if line.startswith("FAILED")))))
    passed, skipped = (sum(line.startswith(word) for line in lines) for word in ("ok ", "skip "))
    return f"{passed} passed, {skipped} skipped; its file is {results.name}"


@functools.cache
def _remove_once(observations: Path) -> None:
    """The contract programs add to the file, and refuse one that an earlier run wrote on another machine."""
    observations.unlink(missing_ok=True)


def contract_tests(job: Job, variables: Mapping[str, str]) -> str:
    observations = job.machine.observations
    _remove_once(observations)
    counts = run_tests(job, {**variables, "MEDUSA_CONTRACT_RESULTS": str(observations)})
    return f"{counts}; the observations are in {observations.name}"
