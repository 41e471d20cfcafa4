"""The copies of FlashInfer's libraries. A small package with its interface, and real ninja, stands for it."""

import importlib
import os
import shutil
import sys

import pytest

from medusa_cuda import api
from medusa_cuda.engines import flashinfer

CORE = '''
import subprocess
from . import env

RULES = """rule compile
  command = cc -E -MMD -MF $out.d {flags} $in -o $out && echo $$PWD >>$out
  depfile = $out.d
  deps = gcc
build kernels.so: compile {source}
"""

class JitSpec:
    name, is_aot, extra_ldflags, needs_device_linking = "kernels", False, None, False

    def __init__(self, flags):
        self.flags, self.build_dir = flags, env.FLASHINFER_WORKSPACE_DIR
        self.ninja_path = self.build_dir / "build.ninja"
        self.sources = [self.build_dir / "generated.c"]
        self.build_dir.mkdir(exist_ok=True)
        self.sources[0].write_text('#include "../toolkit/header.h"')

    @property
    def jit_library_path(self):
        return self.build_dir / "kernels.so"

    def get_compile_commands(self):
        return [{"command": f"compiler -c {self.sources[0]} {self.flags}"}]

    def load(self, path=None):
        return (path or self.jit_library_path).read_text()

    def build_and_load(self):
        self.ninja_path.write_text(RULES.format(flags=self.flags, source=self.sources[0]))
        subprocess.run(["ninja"], cwd=self.build_dir, check=True)
        return self.load()
'''


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns a function that gives a start's library. A library names the folder that it was built in."""
    (tmp_path / "flashinfer/jit").mkdir(parents=True)
    for name, text in {"__init__": "", "jit/__init__": "", "jit/env": "", "jit/core": CORE}.items():
        (tmp_path / f"flashinfer/{name}.py").write_text(text)
    for release in ("toolkit-1", "toolkit-2"):
        (tmp_path / release).mkdir()
        (tmp_path / release / "header.h").write_text(f"the header of {release}")
    (tmp_path / "toolkit").symlink_to("toolkit-1")
    (tmp_path / "compiler").write_text("#!/bin/sh\necho release 1")
    (tmp_path / "compiler").chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{sys.prefix}/bin:{os.environ['PATH']}")
    finders = list(sys.meta_path)

    def run(home, mode, flags="-DA"):
        monkeypatch.setattr(api, "get_mode", lambda: mode)
        for cached in (flashinfer._version_of, flashinfer._package_versions):
            cached.cache_clear()
        undo = flashinfer.carry_libraries(str(tmp_path / f"{home}-cache"))
        core = importlib.import_module("flashinfer.jit.core")
        core.env.FLASHINFER_WORKSPACE_DIR = tmp_path / home
        library = core.JitSpec(flags).build_and_load()
        undo()
        assert sys.meta_path == finders and not hasattr(core.JitSpec.build_and_load, "__wrapped__")
        # FlashInfer opens a library again by this path, to give it a callback.
        assert core.JitSpec(flags).jit_library_path.read_text() == library
        return library

    yield run
    for name in [name for name in sys.modules if name.partition(".")[0] == "flashinfer"]:
        del sys.modules[name]


FILES = {"header": "toolkit/header.h", "library": "pod-*/**/*.so", "list": "pod-*/**/*.json"}
VARIABLES = ("NVCC_APPEND_FLAGS", "CPATH", "FLASHINFER_EXTRA_LDFLAGS", "FLASHINFER_DISABLE_JIT")


@pytest.mark.parametrize("change", [None, "flags", "link", "compiler", "package", *FILES, *VARIABLES])
def test_a_pod_loads_the_captures_library_only_if_it_would_build_the_same(
    start, tmp_path, monkeypatch, change
):
    at_capture = start("capture", api.Mode.RECORD)
    shutil.copytree(tmp_path / "capture-cache", tmp_path / "pod-cache")
    if change in FILES:
        next(tmp_path.glob(FILES[change])).write_text("another")
    elif change in VARIABLES:
        monkeypatch.setenv(change, "another")
    elif change == "link":
        (tmp_path / "toolkit").unlink()
        (tmp_path / "toolkit").symlink_to("toolkit-2")
    elif change == "compiler":
        (tmp_path / "compiler").write_text("#!/bin/sh\necho release 2")
    elif change == "package":
        monkeypatch.setattr("importlib.metadata.version", lambda _: "another")
    in_pod = start("pod", api.Mode.RESTORE, "-DB" if change == "flags" else "-DA")
    assert at_capture.endswith("/capture\n")
    assert in_pod.endswith("/pod\n") if change else in_pod == at_capture


@pytest.mark.parametrize("text", ["", "[]", '{"files": "a", "digest": ""}', '{"files": [1], "digest": ""}'])
def test_a_damaged_list_of_inputs_is_named_and_replaced(start, tmp_path, monkeypatch, text):
    lines = []
    monkeypatch.setattr(api, "log", lines.append)
    start("capture", api.Mode.RECORD)
    inputs = next(tmp_path.glob("capture-cache/**/*.json"))
    saved = inputs.read_text()
    inputs.write_text(text)
    start("capture", api.Mode.RECORD)
    assert len(lines) == 1 and f"{inputs} is damaged" in lines[0]
    assert inputs.read_text() == saved


def test_only_a_capture_makes_copies(start, tmp_path):
    start("pod", api.Mode.RESTORE)
    assert not (tmp_path / "pod-cache").exists()
