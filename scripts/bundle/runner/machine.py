"""What the steps know about the bundle, the machine and the user's options."""

import contextlib
import os
import platform
import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
_LIST_WHEELS_LIBRARIES = """import glob, sys
for path in sys.path: print(*glob.glob(glob.escape(path) + "/nvidia/*/lib"), sep="\\n")"""


@dataclass(frozen=True)
class Machine:
    bundle: Path
    is_emulated: bool
    python: str  # the interpreter that has PyTorch
    model: Path | None
    report: Path
    observations: Path
    vllm_volumes: Path
    nccl: str | None  # the folders of these libraries
    cublas: str | None

    @property
    def medusa(self) -> Path:
        return self.bundle / "bin/medusa"

    def beside_report(self, suffix: str) -> Path:
        return beside(self.report, suffix)

    def variables(self) -> dict[str, str]:
        """Medusa's and GoogleTest's own variables would change what the steps test, so they are left out."""
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("LD_PRELOAD", "MEDUSA_", "GTEST_"))
            or (self.is_emulated and name.startswith("MEDUSA_EMULATOR_"))
        }
        folders = (self.nccl, self.cublas, os.environ.get("LD_LIBRARY_PATH"))
        return kept | {
            "LD_LIBRARY_PATH": ":".join(filter(None, folders)),
            "PATH": f"{os.environ.get('PATH', os.defpath)}:{self.bundle / 'libexec/carried'}",
        }

    def describe(self) -> str:
        commit = (self.bundle / "share/commit.txt").read_text().strip()
        lines = [
            f"Medusa at commit {commit}, {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}",
            f"{platform.system()} {platform.release()}, {os.confstr('CS_GNU_LIBC_VERSION')}, {CORES} cores",
        ]
        if self.is_emulated:
            lines.append("EMULATED: no GPU was used, and these times say nothing about one.")
            lines += (f"{n}={v}" for n, v in sorted(os.environ.items()) if n.startswith("MEDUSA_EMULATOR_"))
        else:
            query = "--query-gpu=name,driver_version,memory.total"
            lines += _lines_from("nvidia-smi", query, "--format=csv,noheader") or [
                "nvidia-smi lists no GPU. To try the bundle without one, pass --emulate."
            ]
            lines += (f"NCCL: {self.nccl or 'not found'}", f"cuBLAS: {self.cublas or 'not found'}")
        return "\n".join(lines)


def beside(report: Path, suffix: str) -> Path:
    """For medusa-report.txt and the suffix "-eval", it is medusa-report-eval."""
    return report.with_name(report.name.removesuffix(".txt") + suffix)


def _lines_from(*command: str) -> list[str]:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, capture_output=True, text=True, timeout=5, check=True
        ).stdout.splitlines()
    return []


def _library_folders(python: str) -> Iterator[str]:
    """PyTorch's come first, since they are known to work with this driver."""
    yield from _lines_from(python, "-c", _LIST_WHEELS_LIBRARIES)
    yield from os.environ.get("LD_LIBRARY_PATH", "").split(":")
    yield from re.findall(r" => (.*)/", "\n".join(_lines_from("/sbin/ldconfig", "-p")))
    yield f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/lib64"


def find_nccl_and_cublas(python: str) -> tuple[str | None, str | None]:
    folders = [folder for folder in dict.fromkeys(_library_folders(python)) if folder]

    def folder_with(*names: str) -> str | None:
        return next((folder for name in names for folder in folders if Path(folder, name).exists()), None)

    return folder_with("libnccl.so.2"), folder_with("libcublas.so.13", "libcublas.so.12")
