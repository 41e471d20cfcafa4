"""The report: a line for each step, then the figures, then every log."""

import contextlib
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .job import interrupted

PASSED, SKIPPED, FAILED = "passed", "skipped", "FAILED"
LONGEST_LOG = 200_000  # characters


class Result(NamedTuple):
    step: str
    outcome: str
    detail: str
    seconds: float
    tests_not_run: int
    figures: Sequence[str]
    log: str


def origin_of(device: str) -> str:
    """Labels a figure by its device, since the library path can lead to the emulator without --emulate."""
    return "emulated" if "emulated" in device else f"measured on {device}"


def _shortened(log: str) -> str:
    if len(log) <= LONGEST_LOG:
        return log
    half = LONGEST_LOG // 2
    return f"{log[:half]}\n[{len(log) - LONGEST_LOG} characters are left out here]\n{log[-half:]}"


def _show(text: str) -> None:
    with contextlib.suppress(OSError):  # the file matters more than a terminal that has gone
        print(text, flush=True)


class Report:
    """A regular file is written again after each step, so that even a killed run leaves what it has found."""

    def __init__(self, path: Path, heading: str) -> None:
        self._path, self._heading = path, heading
        self._began = time.monotonic()
        self._summary: list[str] = []
        self._results: list[Result] = []
        self._lock = threading.Lock()
        _show(heading)

    def begin_part(self, name: str, question: str) -> None:
        self._summary.append(f"\nPart {name}: {question}")
        _show(self._summary[-1])

    def add(self, result: Result) -> None:
        detail = result.detail.replace("\n", "\n" + 10 * " ")
        with self._lock:
            self._results.append(result._replace(log=_shortened(result.log)))
            self._summary.append(f"{result.outcome:7} {result.step:28} {result.seconds:4.0f} s  {detail}")
            _show(self._summary[-1])
            if self._path.is_file():
                self._write(f"The run has not ended. So far: {self._verdict()}")

    def finish(self) -> int:
        """Returns the run's exit status."""
        verdict = self._verdict() + (". The run was interrupted" if interrupted.is_set() else "")
        self._write(verdict)
        _show(f"{self._figures()}\n{verdict}. The report is {self._path}")
        return int(self._count(FAILED) > 0 or interrupted.is_set())

    def _count(self, outcome: str) -> int:
        return sum(result.outcome == outcome for result in self._results)

    def _verdict(self) -> str:
        failed, not_run = self._count(FAILED), sum(result.tests_not_run for result in self._results)
        verdict = f"{failed} of {len(self._results)} steps FAILED" if failed else "No step failed"
        if not_run:
            verdict += f", and {not_run} of their tests did not run"
        return f"{verdict} ({self._count(PASSED)} passed, {self._count(SKIPPED)} skipped)"

    def _figures(self) -> str:
        return "".join("\n" + "\n".join(one.figures) + "\n" for one in self._results if one.figures)

    def _write(self, verdict: str) -> None:
        top = f"{self._heading}\n\n{verdict}. The run took {time.monotonic() - self._began:.0f} s."
        logs = (f"======== {result.step}\n{result.log}" for result in self._results)
        self._path.write_text("\n".join((top, *self._summary, self._figures(), *logs)), encoding="utf-8")
