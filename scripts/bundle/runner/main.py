"""The command line."""

import argparse
import re
import shutil
import signal
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path

from .job import interrupted
from .machine import Machine, beside, find_nccl_and_cublas
from .parts import all_parts
from .report import Report
from .schedule import PART_SECONDS, Part, Scheduler


def _seconds(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be a whole number above 0, not {text!r}")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _program(text: str) -> str:
    if (found := shutil.which(text)) is None:
        raise argparse.ArgumentTypeError(f"it names no program: {text}")
    return str(_path(found))


def _path(text: str) -> Path:
    return Path(text).absolute()


def _parser(bundle: Path, parts: Sequence[Part]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="run",
        description="Tests and times Medusa on this machine's GPU, and writes a report. It needs no network.",
        epilog="It ends with status 0 if no step failed or ran out of time.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    names = [part.name for part in parts]
    add("--part", action="append", choices=names, metavar="NAME", help="only this part; it may be repeated")
    add("--only", type=_pattern, default="", metavar="PATTERN", help="only the steps whose names match this")
    add("--list", action="store_true", help="list the parts and their steps, and run nothing")
    add("--report", type=_path, default="medusa-report.txt", metavar="FILE", help="(%(default)s)")
    add("--observations", type=_path, metavar="FILE", help="the contract tests' JSON (beside the report)")
    add("--seconds", type=_seconds, metavar="N", help=f"the time for the whole run ({PART_SECONDS} a part)")
    add("--model", type=_path, metavar="FOLDER", help="time this Hugging Face model, not a generated one")
    add("--python", type=_program, default="python3", metavar="FILE", help="has PyTorch (%(default)s)")
    add("--vllm", type=_path, default=f"{bundle}-vllm", metavar="FOLDER", help="holds vLLM's volumes")
    add("--emulate", action="store_true", help="use the emulator in place of a GPU, to try the bundle")
    return parser


def _list(parts: Sequence[Part]) -> None:
    for part in parts:
        steps = ", ".join(step.name for group in part.groups for step in group.steps)
        print(f"{part.name}: {part.question}\n{textwrap.indent(textwrap.fill(steps, 100), '    ')}")


def _machine(bundle: Path, options: argparse.Namespace) -> Machine:
    emulator = str(bundle / "lib/medusa/emulator")
    nccl, cublas = (emulator, None) if options.emulate else find_nccl_and_cublas(options.python)
    return Machine(
        bundle=bundle,
        is_emulated=options.emulate,
        python=options.python,
        model=options.model,
        report=options.report,
        observations=options.observations or beside(options.report, "-contract.json"),
        vllm_volumes=options.vllm,
        nccl=nccl,
        cublas=cublas,
    )


def main(bundle: Path) -> int:
    parts = all_parts(bundle)
    parser = _parser(bundle, parts)
    options = parser.parse_args()
    parts = [part.only(options.only) for part in parts if not options.part or part.name in options.part]
    parts = [part for part in parts if part.groups]
    if not parts:
        print(f"No step's name matches {options.only.pattern}. `run --list` shows them.")
        return 1
    if options.list:
        _list(parts)
        return 0
    if re.search("[: ]", str(bundle)):
        parser.error(f"LD_PRELOAD cannot hold spaces or colons, so move the bundle out of {bundle}")
    if options.observations and (options.observations.is_dir() or not options.observations.parent.is_dir()):
        parser.error("cannot write the observations; name a file in an existing folder with --observations")
    try:
        options.report.write_text("")
    except OSError as error:
        parser.error(f"cannot write the report ({error.strerror}); name another file with --report")

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())
    machine = _machine(bundle, options)
    report = Report(machine.report, machine.describe())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Scheduler(machine, report, Path(folder)).run(parts, options.seconds)
        return report.finish()
