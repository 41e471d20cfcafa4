"""Captures and restores stock `vllm serve`, from the volumes or from the interpreter's own packages."""

import re
from pathlib import Path

from .job import FailedError, Job, SkippedError, last_line, text_of
from .pytorch import add_to_python_path, python_lacks, use_pytest, use_pytorch

_HAS_VLLM = "import importlib.util, sys; importlib.util.find_spec('vllm') or sys.exit('it has no vLLM')"
_UNPACK = 'folder=$1 && shift && cat -- "$@" | tar -x --zstd --no-same-owner -C "$folder"'


def _volumes_in(folder: Path) -> list[Path]:
    counts = {
        int(found[1]) for file in folder.glob("*") if (found := re.fullmatch(r"\d+-of-(\d+)", file.name))
    }
    if len(counts) > 1:
        raise FailedError(f"{folder} holds volumes from several runs of scripts/gpu-bundle")
    volumes = [folder / f"{number}-of-{count}" for count in counts for number in range(1, count + 1)]
    if missing := [volume.name for volume in volumes if not volume.is_file()]:
        raise FailedError(f"{folder} lacks these volumes: {', '.join(missing)}")
    return volumes


def _unpack(job: Job, volumes: list[Path]) -> None:
    packages = job.folder / "packages"
    packages.mkdir()
    job.output_of("unpacking vLLM's volumes", ["sh", "-c", _UNPACK, "sh", packages, *volumes])
    packed = (packages / "python-version").read_text()
    asking = [job.machine.python, "-c", "import sys; print(*sys.version_info[:2], sep='.', end='')"]
    if (own := job.output_of("asking for Python's version", asking)) != packed:
        raise FailedError(
            f"the volumes are for Python {packed}; pack them with `scripts/gpu-bundle --vllm {own}`"
        )
    add_to_python_path(job, packages)


def serve_with_vllm(job: Job) -> str:
    machine = job.machine
    # The emulator needs a vLLM whose kernels have been compiled to PTX, which the volumes' is not.
    volumes = [] if machine.is_emulated else _volumes_in(machine.vllm_volumes)
    if not volumes and (error := python_lacks(job, _HAS_VLLM)):
        remedy = (
            "name one that has with --python" if machine.is_emulated else "see `scripts/gpu-bundle --vllm`"
        )
        raise SkippedError(f"{machine.python}: {error}; {remedy}")
    use_pytorch(job)
    use_pytest(job)
    if volumes:
        _unpack(job, volumes)
    add_to_python_path(job, machine.bundle / "share/tests/engines")
    command = [machine.python, str(machine.bundle / "share/tests/gpu/vllm_serve.py"), str(job.folder)]
    command += ["--emulated"] * machine.is_emulated + [f"--model={machine.model}"] * bool(machine.model)
    figures = job.folder / "figures"
    problem = job.supervise(command, output=figures)
    if text := text_of(figures).rstrip():
        job.figures.append(f"{job.name}, {text}")
    if problem:
        raise FailedError(last_line(text_of(job.log)) if problem == "ended with status 1" else problem)
    return "every graph restored, and the tokens and their log-probabilities are the same"
