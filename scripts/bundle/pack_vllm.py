"""Packs stock vLLM into volumes that each travel as a bundle does. Usage: pack_vllm.py PYTHON-VERSION FOLDER.

The volumes are one compressed tar file, cut into pieces. Unpacked, it is a folder for PYTHONPATH, over the
PyTorch that the machine with the GPU has.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from assemble import ROOT, SIZE_LIMIT

REQUIREMENTS = ROOT / "scripts/lib/engines-vllm-requirements.txt"
OLDER_TORCH = ROOT / "tests/engines/vllm_bench/older_torch.py"
VOLUME = re.compile(r"\d+-of-\d+")
# The first four must match the machine's PyTorch. vLLM needs the other two only for some models.
NOT_PACKED = ("torchvision", "numpy", "cuda-bindings", "cuda-pathfinder", "numba", "llvmlite")
# The Rust front end is off by default, and the scripts name this machine's interpreter.
UNUSED = ("vllm/vllm-rs", "bin")
PLATFORMS = ("linux", "manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36)))


def install(python_version: str, packages: Path) -> None:
    pins = [line for line in REQUIREMENTS.read_text().splitlines() if not line.startswith("#")]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command += ["--only-binary=:all:", "--python-version", python_version, "--target", str(packages)]
    command += (f"--platform={platform}_x86_64" for platform in PLATFORMS)
    command += ["--root-user-action=ignore", *(pin for pin in pins if pin.split("==")[0] not in NOT_PACKED)]
    if subprocess.run(command, check=False).returncode != 0:
        sys.exit(f"error: pip could not fetch vLLM's wheels for Python {python_version}")


def main(python_version: str, folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and all(VOLUME.fullmatch(f.name) for f in folder.iterdir())):
        sys.exit(f"error: {folder} exists and holds something other than vLLM's volumes; name a new folder")
    with tempfile.TemporaryDirectory() as work:
        packages, whole = Path(work, "packages"), Path(work, "packages.tar.zst")
        install(python_version, packages)
        shutil.copy(OLDER_TORCH, packages)
        (packages / "sitecustomize.py").write_text("import older_torch\n")
        (packages / "python-version").write_text(python_version)
        left_out = (f"--exclude=./{path}" for path in UNUSED)
        compress = "--use-compress-program=zstd -9 --long -T0"
        subprocess.run(["tar", "-cf", whole, compress, "-C", packages, *left_out, "."], check=True)

        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        size = whole.stat().st_size
        count = -(-size // SIZE_LIMIT)
        with whole.open("rb") as source:
            for number in range(1, count + 1):
                (folder / f"{number}-of-{count}").write_bytes(source.read(SIZE_LIMIT))
    print(f"{folder} holds vLLM for Python {python_version}: {size / (1 << 20):.0f} MiB in {count} volumes.")
    print("Copy them, one at a time if need be, to a folder of that name beside the bundle.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
