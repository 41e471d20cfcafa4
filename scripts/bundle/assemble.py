"""Copies what the GPU bundle needs out of a build tree. Usage: assemble.py BUILD FOLDER."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tomllib

# With a checkout beside it, a bundle then stays under 64 MiB.
SIZE_LIMIT = 56 << 20
SCRIPTS = Path(__file__).resolve().parent
ROOT = SCRIPTS.parents[1]
PARTS = ("bin", "include", "lib", "libexec/tests", "share")
CARRIED = Path("lib/carried")
ZSTD = Path("libexec/carried/zstd")  # for the tests that look into archives, and for vLLM's volumes
MANIFEST = Path("share/tests.txt")
# The C library must match the machine's loader, and NVIDIA's libraries its driver.
FROM_THE_MACHINE = re.compile(r"(ld-linux|lib(c|m|dl|rt|pthread|resolv)\.so|libcu|libnccl|libnv)")


@dataclass
class Test:
    name: str
    program: Path
    on_driver: bool
    variables: list[str]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def list_tests(build: Path) -> list[Test]:
    tests = []
    for test in json.loads(output_of("ctest", "--test-dir", build, "--show-only=json-v1"))["tests"]:
        properties = {entry["name"]: entry["value"] for entry in test["properties"]}
        on_driver = "driver" in properties.get("LABELS", [])
        program = Path(test["command"][0])
        variables = [v for v in properties.get("ENVIRONMENT", []) if not v.startswith("LD_LIBRARY_PATH=")]
        if on_driver and (len(test["command"]) > 1 or program.parent != build / "libexec/tests"):
            sys.exit(f"error: {test['name']} is labelled driver, and is not a plain GoogleTest program")
        tests.append(Test(test["name"], program, on_driver, variables))
    return tests


def is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def libraries_of(binary: Path, build: Path) -> dict[str, Path]:
    """The system's libraries that the binary loads and another machine may lack, by name."""
    found = re.findall(r"^\s*(\S+) => (/.*) \(0x", output_of("ldd", binary), re.MULTILINE)
    return {
        name: Path(path)
        for name, path in found
        if not FROM_THE_MACHINE.match(name) and build not in Path(path).resolve().parents
    }


def point_at_carried_libraries(binary: Path, folder: Path) -> None:
    """Unlike LD_LIBRARY_PATH, a run path does not reach the machine's own programs that tests start."""
    kept = [p for p in output_of("patchelf", "--print-rpath", binary).strip().split(":") if "$ORIGIN" in p]
    carried = "$ORIGIN/" + os.path.relpath(folder / CARRIED, binary.parent)
    output_of("patchelf", "--force-rpath", "--set-rpath", ":".join([*kept, carried]), binary)


def unused_programs(build: Path, tests: list[Test]) -> set[Path]:
    """The test programs that the bundle never starts, because no file that it runs holds their name."""
    unused = {path for path in (build / "libexec/tests").iterdir() if path.is_file() and path.suffix != ".so"}
    users = [*SCRIPTS.glob("runner/*.py"), *(test.program for test in tests if test.on_driver)]
    helpers = unused - {test.program for test in tests}
    for user in users:
        content = user.read_bytes()
        named = {helper for helper in helpers if helper.name.encode() in content}
        helpers -= named
        users += named
    return unused - set(users)


def copy_programs(build: Path, folder: Path, left_out: set[Path]) -> None:
    libraries: dict[str, Path] = {}
    built = sorted(path for part in PARTS for path in (build / part).rglob("*") if path not in left_out)
    copies = {path: folder / path.relative_to(build) for path in built if path.is_file()}
    for source, copy in (*copies.items(), (Path("/usr/bin/zstd"), folder / ZSTD)):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy, follow_symlinks=False)
        if copy.is_symlink() or not is_binary(copy):
            continue
        output_of("strip", "--strip-unneeded", copy)
        if needed := libraries_of(source, build):
            point_at_carried_libraries(copy, folder)
            libraries |= needed
    (folder / CARRIED).mkdir()
    for name, path in libraries.items():
        shutil.copy(path, folder / CARRIED / name)


def copy_python(share: Path) -> None:
    """The package, the sample, the workloads, and the package's tests that start one of `programs/`."""
    tests = ROOT / "tests/torch"
    programs = list((tests / "programs").glob("*.py"))
    sources = [*(ROOT / "python").rglob("*.py"), *(ROOT / "samples/torch").glob("*.py"), *programs]
    sources += (t for t in tests.glob("test_*.py") if any(f'"{p.name}"' in t.read_text() for p in programs))
    sources += (*ROOT.glob("tests/gpu/workloads/*.py"), ROOT / "tests/gpu/vllm_serve.py")
    for source in (*sources, tests / "conftest.py", ROOT / "tests/engines/conftest.py"):
        copy = share / source.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)


def declare_plugins(packages: Path) -> None:
    """Engines find the plugins by the entry points that installing the wheel would declare."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    folder = packages / "medusa_cuda-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: medusa-cuda\nVersion: 0\n")
    lines = (f"[{group}]\n{name} = {to}\n" for group, table in groups.items() for name, to in table.items())
    (folder / "entry_points.txt").write_text("".join(lines))


def copy_scripts(folder: Path, tests: list[Test]) -> None:
    (folder / "share").mkdir(parents=True)
    (folder / MANIFEST).write_text("".join("\t".join([t.program.name, *t.variables]) + "\n" for t in tests))
    shutil.copy(SCRIPTS / "run", folder)
    shutil.copytree(SCRIPTS / "runner", folder / "share/runner", ignore=shutil.ignore_patterns("__pycache__"))
    described = subprocess.run(
        ["git", "-C", SCRIPTS, "describe", "--always", "--dirty"], capture_output=True, text=True, check=False
    )
    (folder / "share/commit.txt").write_text(described.stdout or "unknown\n")


def main(build: Path, folder: Path) -> None:
    if (folder / MANIFEST).is_file():
        shutil.rmtree(folder)
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        sys.exit(f"error: {folder} exists and is not a bundle; name a new folder")
    tests = list_tests(build)
    bundled = [test for test in tests if test.on_driver]
    copy_scripts(folder, bundled)
    copy_python(folder / "share")
    declare_plugins(folder / "share/python")
    # The bundle's programs are built for CUDA 13, and an emulated PyTorch has its own links to the stand-ins.
    for_cuda_12 = set((build / "lib/medusa/emulator").glob("*.so.12"))
    copy_programs(build, folder, unused_programs(build, tests) | for_cuda_12)

    size = sum(path.lstat().st_size for path in folder.rglob("*"))
    if size >= SIZE_LIMIT:
        sys.exit(f"error: {folder} takes {size / (1 << 20):.1f} MiB, and the limit is {SIZE_LIMIT >> 20} MiB")
    print(f"{folder} holds {len(bundled)} test programs in {size / (1 << 20):.1f} MiB.")
    print("Copy it to a machine with a GPU and start its script, `run`.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
