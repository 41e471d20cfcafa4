"""Builds and runs installations of Medusa in a scratch folder, outside the checkout."""

import atexit
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MEDUSA_BUILD_DIR", ROOT / "build"))
RUNTIME_PROJECT = "packaging/runtime"
SAMPLE = [
    "medusa-sample-llm",
    "--json",
    "--prompt=hi",
    "--batch-sizes=1,2",
    "--profile-tokens=16",
    "--context=64",
]

scratch = tempfile.TemporaryDirectory(prefix="medusa-packaging-")
SCRATCH = Path(scratch.name).resolve()
atexit.register(scratch.cleanup)


def attempt(*command: str | Path, **variables: str | Path) -> subprocess.CompletedProcess[str]:
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, cwd=SCRATCH, capture_output=True, text=True, timeout=1800)


def run(*command: str | Path, **variables: str | Path) -> str:
    result = attempt(*command, **variables)
    if result.returncode != 0:
        raise AssertionError(f"{command} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


def setting(name: str) -> str:
    return str(re.findall(rf"^{name}:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)[0])


def like_the_build(project: str = ".") -> dict[str, str]:
    """With the same compiler, flags and depth of folder, ccache has every object already.

    `project` is the folder of the pyproject.toml, from the root of the source.
    """
    return {
        "CXX": setting("CMAKE_CXX_COMPILER"),
        "CUDA_HOME": str(Path(setting("MEDUSA_NVCC")).resolve().parents[1]),
        "SKBUILD_BUILD_DIR": os.path.relpath("build", project),
        "CMAKE_ARGS": f"-DMEDUSA_WARNINGS_AS_ERRORS={setting('MEDUSA_WARNINGS_AS_ERRORS')} "
        "-DMEDUSA_PRECOMPILE_HEADERS=OFF",
    }


def copy_of_source(name: str) -> Path:
    """A repository with the checkout's files as they are now, committed or not."""
    folder = SCRATCH / name
    for file in run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split(
        "\0"
    ):
        if (ROOT / file).is_file():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / file, folder / file)
    git: list[str | Path] = [
        "git",
        "-C",
        folder,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
    ]
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--message=Copy")
    return folder


def new_environment(name: str) -> Path:
    run(sys.executable, "-m", "venv", SCRATCH / name)
    return SCRATCH / name


@functools.cache
def wheel() -> Path:
    source = copy_of_source("source-of-wheel")
    pip = new_environment("builder") / "bin/pip"
    run(pip, "wheel", "--wheel-dir", SCRATCH / "wheels", source, **like_the_build())
    shutil.rmtree(source)
    (built,) = (SCRATCH / "wheels").iterdir()
    return built


@functools.cache
def runtime_wheel() -> Path:
    """It is built from the URL that docs/deploy/installing.md gives."""
    source = copy_of_source("source-of-runtime")
    url = f"git+file://{source}#subdirectory={RUNTIME_PROJECT}"
    folder = SCRATCH / "runtime-wheels"
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-cache-dir", "--wheel-dir", folder, url, **like_the_build(RUNTIME_PROJECT))
    shutil.rmtree(source)
    (built,) = folder.iterdir()
    return built


def path_with(prefix: Path) -> str:
    return f"{prefix / 'bin'}:{os.environ['PATH']}"


def starts(prefix: Path, *program: str | Path, **variables: str | Path) -> tuple[str, str]:
    """What the program prints at a normal start, and at one that this installation restores."""
    medusa = prefix / "bin/medusa"
    archive = prefix / f"{Path(program[0]).name}.medusa"
    variables["PATH"] = path_with(prefix)
    normal = run(*program, LD_LIBRARY_PATH=prefix / "lib/medusa/emulator", **variables)
    run(medusa, "capture", "--emulate", "-o", archive, "--", *program, **variables)
    return normal, run(medusa, "run", archive, "--strict", "--emulate", "--", *program, **variables)
