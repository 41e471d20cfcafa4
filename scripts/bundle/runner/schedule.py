"""Steps, the parts that they make up, and the time that each is given."""

import re
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .job import FailedError, Job, SkippedError, interrupted
from .machine import CORES, Machine
from .report import FAILED, PASSED, SKIPPED, Report, Result

# The rest of eight minutes is for looking at the machine, stopping programs and writing the report.
PART_SECONDS = 450


class Step(NamedTuple):
    name: str
    work: Callable[[Job], str]  # returns the words for a pass, or raises FailedError or SkippedError
    silence: float = 45  # see `Job`


class Group(NamedTuple):
    """Steps that run side by side. Earlier groups must leave it `seconds`."""

    seconds: int
    steps: Sequence[Step]


class Part(NamedTuple):
    name: str
    question: str
    groups: Sequence[Group]

    @property
    def seconds(self) -> int:
        return sum(group.seconds for group in self.groups)

    def only(self, pattern: re.Pattern[str]) -> "Part":
        groups = (Group(one.seconds, [s for s in one.steps if pattern.search(s.name)]) for one in self.groups)
        return self._replace(groups=[group for group in groups if group.steps])


def deadlines(reserved: Sequence[int], end: float) -> Iterator[float]:
    """Yields the deadline of each task as it begins, given the seconds that are reserved for each.

    A task may take all the time that later tasks do not need. If time is short, all get less in proportion.
    So a slow task never keeps a later one from running.
    """
    for number, own in enumerate(reserved):
        now, later = time.monotonic(), sum(reserved[number + 1 :])
        yield now + max(end - now - later, (end - now) * own / (own + later))


class Scheduler:
    def __init__(self, machine: Machine, report: Report, work_folder: Path) -> None:
        self._machine, self._report, self._work_folder = machine, report, work_folder

    def run(self, parts: Sequence[Part], seconds: int | None) -> None:
        """The parts share `seconds`. Without that, each has PART_SECONDS."""
        shared = deadlines([part.seconds for part in parts], time.monotonic() + (seconds or 0))
        for part in parts:
            if interrupted.is_set():
                return
            end = next(shared) if seconds else time.monotonic() + PART_SECONDS
            self._report.begin_part(part.name, part.question)
            reserved = [group.seconds for group in part.groups]
            for group, deadline in zip(part.groups, deadlines(reserved, end), strict=True):
                with ThreadPoolExecutor(CORES) as pool:
                    for running in [pool.submit(self._run_step, step, deadline) for step in group.steps]:
                        running.result()

    def _run_step(self, step: Step, deadline: float) -> None:
        if interrupted.is_set():
            return
        began = time.monotonic()
        folder = self._work_folder / step.name
        folder.mkdir()
        # The emulator runs kernels on the processor, and takes longer between two lines of output.
        silence = max(step.silence, 120) if self._machine.is_emulated else step.silence
        job = Job(step.name, self._machine, folder, deadline, silence, self._machine.variables())
        try:
            outcome, detail = PASSED, step.work(job)
        except SkippedError as reason:
            outcome, detail = SKIPPED, str(reason)
        except FailedError as failure:
            outcome, detail = FAILED, str(failure)
        except (
            Exception
        ) as error:  # such as output in an unforeseen form, which must not cost the other steps
            job.write_log(traceback.format_exc())
            outcome, detail = FAILED, f"the runner failed: {error!r}"
        seconds = time.monotonic() - began
        self._report.add(
            Result(step.name, outcome, detail, seconds, job.tests_not_run, job.figures, job.all_logs())
        )
