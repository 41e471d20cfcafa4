"""scikit-build-core's build backend, which also takes the CUDA toolkit from PyPI if the machine has none.

NVIDIA's wheels are too large to require of everyone, and pyproject.toml cannot state the condition.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from scikit_build_core import build as backend
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]]

TOOLKIT_WHEELS = "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl,cublas]==13.0.*"
NCCL_WHEEL = "nvidia-nccl-cu13==2.28.*"


def _text_of(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def _in_wheels(folder: str) -> list[Path]:
    return [Path(entry, "nvidia", folder) for entry in sys.path]


def _find_toolkit(others: Iterable[Path] = ()) -> Path | None:
    roots = [Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    for root in (*roots, *others):
        version = re.search(r"^#define CUDA_VERSION (\d+)", _text_of(root / "include/cuda.h"), re.MULTILINE)
        complete = (root / "bin/nvcc").is_file() and (root / "include/cublasLt.h").is_file()
        if complete and version and int(version[1]) >= 13000:
            return root
    return None


def _find_nccl(toolkit: Path | None, others: Iterable[Path] = ()) -> Path | None:
    roots = [root for root in (toolkit, Path("/usr"), *others) if root]
    return next((root for root in roots if "ncclAlltoAll" in _text_of(root / "include/nccl.h")), None)


def _missing_wheels() -> list[str]:
    toolkit = _find_toolkit()
    return ([] if toolkit else [TOOLKIT_WHEELS]) + ([] if _find_nccl(toolkit) else [NCCL_WHEEL])


def _with_toolkit(given: Settings | None) -> Settings:
    found: Settings = {}
    if toolkit := _find_toolkit(_in_wheels("cu13")):
        found["cmake.define.MEDUSA_NVCC"] = str(toolkit / "bin/nvcc")
    if nccl := _find_nccl(toolkit, _in_wheels("nccl")):
        found["cmake.define.MEDUSA_NCCL_ROOT"] = str(nccl)
    return found | (given or {})


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return [*backend.get_requires_for_build_wheel(config_settings), *_missing_wheels()]


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return [*backend.get_requires_for_build_editable(config_settings), *_missing_wheels()]


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return str(backend.build_wheel(wheel_directory, _with_toolkit(config_settings), metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return str(backend.build_editable(wheel_directory, _with_toolkit(config_settings), metadata_directory))
