"""Runs a page's shell blocks as a reader would. docs/internals/testing.md lists the marks of blocks."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from pages import blocks

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MEDUSA_BUILD_DIR", ROOT / "build")).resolve()
PROMETHEUS = Path(os.environ.get("MEDUSA_TEST_PROMETHEUS") or ROOT / "build/tools/prometheus").resolve()
PATIENCE_SECONDS = 180
ENGINE_PORT, PROMETHEUS_PORT = "8000", "9090"
OTHER_LANGUAGES = ("text", "c", "cpp", "cmake", "python", "json")
SEPARATOR = "--- the next block ---"
CHECK_SERVER = f"""
until curl -sf http://127.0.0.1:{ENGINE_PORT}/health; do kill -0 $!; sleep 0.2; done
curl -s http://127.0.0.1:{ENGINE_PORT}/metrics | grep -x 'medusa_start_restored 1.0'
kill $!; wait $!
"""


class Step(NamedTuple):
    script: str
    expected: list[str]  # lines of its output


def steps_of(page: str) -> list[Step]:
    """Returns what to run, and raises ValueError for a block that is neither run nor excused."""
    steps: list[Step] = []
    follows_step = False
    for mark, language, text in blocks(page):
        kind, _, detail = mark.partition(": ")
        count = len(steps)
        if language == "output" and follows_step:
            steps[-1].expected.extend(text.splitlines())
        elif language != "sh":
            if language not in OTHER_LANGUAGES:
                raise ValueError(f"this block has no known language, or no command before it:\n{text}")
        elif not mark:
            steps.append(Step(text, []))
        elif mark == "serves":
            *before, server = text.splitlines()
            steps.append(Step("\n".join([*before, server.partition(" #")[0] + " &", CHECK_SERVER]), []))
        elif kind == "run by" and detail:
            if not (ROOT / detail.split()[0]).is_file():
                raise ValueError(f"the script of this mark does not exist: {mark}")
        elif kind != "not run" or not detail:
            raise ValueError(f"this mark is unknown, or gives no reason: {mark}")
        follows_step = len(steps) > count
    return steps


def free_ports() -> dict[str, str]:
    with socket.socket() as first, socket.socket() as second:
        for one in (first, second):
            one.bind(("127.0.0.1", 0))
        return {ENGINE_PORT: str(first.getsockname()[1]), PROMETHEUS_PORT: str(second.getsockname()[1])}


def variables(home: Path, port: str) -> dict[str, str]:
    programs = [ROOT / "samples/stand_in", BUILD / "bin", PROMETHEUS / "usr/bin", Path(sys.executable).parent]
    return {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PATH": ":".join(map(str, [*programs, os.defpath])),
        "PYTHONPATH": f"{ROOT / 'python'}:{PROMETHEUS / 'python'}",
        "PYTHONDONTWRITEBYTECODE": "1",
        "MEDUSA_EMULATE": "1",
        "STAND_IN_PORT": port,
    }


def run_script(script: str) -> str:
    """Returns what the script printed. Whatever it leaves running is stopped."""
    ports = free_ports()
    script = re.sub(rf"\b({'|'.join(ports)})\b", lambda port: ports[port[0]], script)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        folder, log = home / "guide", home / "log"
        folder.mkdir()
        (folder / "medusa").symlink_to(ROOT)
        with log.open("a") as output:
            shell = subprocess.Popen(
                ["bash", "-e", "-o", "pipefail", "-c", script],
                cwd=folder,
                env=variables(home, ports[ENGINE_PORT]),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(PATIENCE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        printed = log.read_text(errors="replace")
        if shell.wait() != 0:
            raise AssertionError(f"a command failed or hung, with status {shell.returncode}:\n{printed}")
        return printed


def follow(page: str) -> None:
    """Raises AssertionError if a command fails, or does not print what the page shows."""
    steps = steps_of(page)
    printed = run_script("".join(f"{step.script}\necho '{SEPARATOR}'\n" for step in steps))
    for step, output in zip(steps, printed.split(f"{SEPARATOR}\n")[:-1], strict=True):
        lines = iter(output.splitlines())
        for expected in step.expected:
            pattern = ".*".join(map(re.escape, expected.split("...")))
            if not any(re.fullmatch(pattern, line) for line in lines):
                raise AssertionError(f"{step.script}did not print\n{expected}\nbut\n{output}")
