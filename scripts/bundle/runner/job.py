"""Runs the programs of one step, and stops any that hangs or outlasts the step's time."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .machine import Machine

Command = Sequence[str | Path]
interrupted = threading.Event()


class FailedError(Exception):
    """Ends a step as failed. The message goes into the report's line for the step."""


class SkippedError(Exception):
    """Ends a step as skipped, with the reason. A skipped step never counts as passed."""


def text_of(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def _processes() -> Iterator[tuple[int, int, int]]:
    """Yields each process's id, its parent's and its session's."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            _, parent, _, session, *_ = (folder / "stat").read_bytes().rpartition(b") ")[2].split()
            yield int(folder.name), int(parent), int(session)


def _kill_with_descendants(leader: int) -> None:
    """Kills the leader's session, and each session that a process of it has started, such as a server's."""
    processes = list(_processes())
    sessions = {leader}
    doomed: set[int] = set()
    while found := {
        row for row in processes if row[0] not in doomed and (row[1] in doomed or row[2] in sessions)
    }:
        doomed.update(process for process, _, _ in found)
        sessions.update(session for _, _, session in found)
    for process in doomed:
        with contextlib.suppress(OSError):
            os.kill(process, signal.SIGKILL)


@dataclass
class Job:
    """One run of a step."""

    name: str
    machine: Machine
    folder: Path  # for its temporary files
    deadline: float  # by time.monotonic
    silence: float  # a program that prints nothing for this many seconds is taken to hang
    variables: dict[str, str]
    figures: list[str] = field(default_factory=list)  # lines for the report, kept even if the step fails
    tests_not_run: int = 0

    @property
    def log(self) -> Path:
        return self.folder / "step.log"

    def has_time(self) -> bool:
        return time.monotonic() < self.deadline and not interrupted.is_set()

    def write_log(self, text: str) -> None:
        with self.log.open("a") as log:
            log.write(text + "\n")

    def all_logs(self) -> str:
        """The step's own log, and every other file in its folder whose name ends in .log."""
        others = sorted(set(self.folder.glob("*.log")) - {self.log})
        return text_of(self.log) + "".join(f"-- {path.name}\n{text_of(path)}" for path in others)

    def supervise(
        self,
        command: Command,
        *,
        output: Path | None = None,
        log: Path | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> str | None:
        """Returns what went wrong, or None. Standard output joins the log, unless `output` is given."""
        log = log or self.log
        output = output or log
        with output.open("ab") as out, log.open("ab") as err:
            try:
                process = subprocess.Popen(
                    command,
                    env={**self.variables, "TMPDIR": str(self.folder), **(variables or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            except OSError as error:
                return f"could not be started: {error.strerror}"
        try:
            return self._watch(process, (output, log))
        finally:
            # A process that is stuck in the driver outlives its kill, so it is not waited for.
            _kill_with_descendants(process.pid)

    def _watch(self, process: subprocess.Popen[bytes], files: Sequence[Path]) -> str | None:
        printed, last_change = 0, time.monotonic()
        while self.has_time():
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(0.2)
                return f"ended with status {status if status > 0 else 128 - status}" if status else None
            if (size := sum(file.stat().st_size for file in files)) != printed:
                printed, last_change = size, time.monotonic()
            elif time.monotonic() - last_change > self.silence:
                return f"printed nothing for {self.silence:.0f} s"
        return "was interrupted" if interrupted.is_set() else "ran out of time"

    def output_of(self, label: str, command: Command, variables: Mapping[str, str] | None = None) -> str:
        """Returns the command's standard output. If the command fails, so does the step."""
        output = self.folder / "output"
        output.unlink(missing_ok=True)
        self.write_log(f"-- {label}")
        began = self.log.stat().st_size
        if (problem := self.supervise(command, output=output, variables=variables)) is not None:
            said = last_line(self.log.read_bytes()[began:].decode(errors="replace"))
            self.write_log(text_of(output))
            raise FailedError(f"{label} {problem}" + (f": {said}" if said else ""))
        return text_of(output)
