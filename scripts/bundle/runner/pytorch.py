"""Prepares a step to use the machine's own PyTorch, and runs the PyTorch package's tests."""

import os
import re
from pathlib import Path

from .job import FailedError, Job, SkippedError, last_line, text_of

# Importing PyTorch from a cold disk, or compiling, prints nothing for a long time.
SILENCE = 180
_HAS_PYTORCH = "import importlib.util, sys; importlib.util.find_spec('torch') or sys.exit('it has none')"
_USES_THE_GPU = "import torch; torch.ones(1, device='cuda').add(1).item()"
_lacks: dict[str, str | None] = {}  # by the code that was tried: the error, or None


def python_lacks(job: Job, code: str, *, must_work: bool = False) -> str | None:
    """Returns the error with which the interpreter refuses the code, or None. The answer is cached.

    A crash or a hang is no answer: it fails the step, and the next step asks again. With `must_work`, so does
    any other error.
    """
    if code not in _lacks:
        log = job.folder / "probe"
        log.unlink(missing_ok=True)
        problem = job.supervise([job.machine.python, "-c", code], log=log)
        said = last_line(text_of(log))
        # Python ends with status 1 after an exception, and when it exits with a message.
        if problem and (must_work or problem != "ended with status 1"):
            job.write_log(text_of(log))
            raise FailedError(f"{job.machine.python} {problem}" + (f": {said}" if said else ""))
        _lacks[code] = problem and (said or problem)
    return _lacks[code]


def add_to_python_path(job: Job, *folders: Path) -> None:
    earlier = job.variables.get("PYTHONPATH", "").split(os.pathsep)
    job.variables["PYTHONPATH"] = os.pathsep.join([*map(str, folders), *filter(None, earlier)])


def use_pytorch(job: Job) -> None:
    """Gives the step Medusa's package and empty compile caches. Without PyTorch it is skipped."""
    add_to_python_path(job, job.machine.bundle / "share/python")
    job.variables |= {
        "PYTHONUNBUFFERED": "1",
        "MEDUSA_BUILD_DIR": str(job.machine.bundle),
        "TRITON_CACHE_DIR": str(job.folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(job.folder / "inductor"),
    }
    if job.machine.is_emulated:
        # conda-forge's Triton finds neither the emulator nor an assembler for compute capability 12.0.
        tools = Path(job.machine.python).parent
        job.variables["TRITON_LIBCUDA_PATH"] = str(job.machine.bundle / "lib/medusa/emulator")
        job.variables["TRITON_PTXAS_BLACKWELL_PATH"] = str(tools / "ptxas")
    # Few builds of PyTorch run on the emulator. On a GPU, one that is installed has to work.
    if error := python_lacks(job, _HAS_PYTORCH) or python_lacks(
        job, _USES_THE_GPU, must_work=not job.machine.is_emulated
    ):
        raise SkippedError(f"{job.machine.python} has no PyTorch that works here: {error}")


def use_pytest(job: Job) -> None:
    if error := python_lacks(job, "import pytest"):
        raise SkippedError(f"{job.machine.python} has no pytest: {error}")


def package_tests(job: Job, file: Path) -> str:
    if job.machine.is_emulated:
        # Some tests ask the emulator for two devices. This hides any that the emulated machine does not have.
        devices = int(job.variables.get("MEDUSA_EMULATOR_DEVICES", "1"))
        job.variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(devices)))
    use_pytorch(job)
    use_pytest(job)
    needs_two = "import sys, torch; torch.cuda.device_count() > 1 or sys.exit('this machine has one GPU')"
    if file.name == "test_ranks.py" and (error := python_lacks(job, needs_two)):
        raise SkippedError(f"PyTorch's ranks need a GPU each: {error}")
    options = ["--verbose", "-rfEs", "--color=no", "-p", "no:cacheprovider", f"--rootdir={file.parents[2]}"]
    problem = job.supervise([job.machine.python, "-m", "pytest", *options, file])
    outcomes = re.findall(r"^\S+::(.+) (PASSED|SKIPPED|FAILED|ERROR)\b", text_of(job.log), re.MULTILINE)
    passed, skipped = ([outcome for _, outcome in outcomes].count(word) for word in ("PASSED", "SKIPPED"))
    failed = [test for test, outcome in outcomes if outcome in ("FAILED", "ERROR")]
    counts = f"{passed} passed, {skipped} skipped, {len(failed)} failed"
    if problem:
        raise FailedError("\n".join((f"{counts}; pytest {problem}", *failed)))
    if passed == 0:
        raise SkippedError(counts)
    return counts
