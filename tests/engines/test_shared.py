"""The parts of `medusa_cuda.engines` that need no engine."""

import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
from conftest import MEDUSA

from medusa_cuda.engines import caches, gate, identity, timing


def test_an_untested_version_needs_the_variable(monkeypatch):
    monkeypatch.delenv(gate.TRY_UNTESTED, raising=False)
    assert gate.untested_version("1.2.0+cu129", ["1.2.0"]) is None
    assert "1.2.0rc1" in gate.untested_version("1.2.0rc1", ["1.2.0"])
    monkeypatch.setenv(gate.TRY_UNTESTED, "0")
    assert gate.TRY_UNTESTED in gate.untested_version("1.3.0", ["1.2.0"])
    monkeypatch.setenv(gate.TRY_UNTESTED, "1")
    assert gate.untested_version("1.3.0", ["1.2.0"]) is None


def test_a_missing_seam_is_named():
    assert gate.missing_seam({"json:JSONDecoder.decode": ["s"]}) is None
    assert "json.JSONDecoder.undo" in gate.missing_seam({"json:JSONDecoder.undo": []})
    assert "no parameter text" in gate.missing_seam({"json:JSONDecoder.decode": ["text"]})
    assert "json.gone" in gate.missing_seam({"json.gone:thing": []})


def test_a_check_that_fails_is_a_reason():
    assert gate.reason_from(lambda: None) is None
    assert "KeyError('renamed')" in gate.reason_from(lambda: {}["renamed"])


def test_the_first_token_is_reported_without_the_gpus_name(capfd, monkeypatch):
    def no_gpu():
        raise RuntimeError("no GPU is visible")

    monkeypatch.setenv("MEDUSA_ENGINE_STARTED", "0")
    clock = timing.FirstToken("engine", no_gpu)
    clock.request()
    clock.token()
    assert "engine's time to first token on this GPU was" in capfd.readouterr().err


DECLINE = """
import subprocess, sys
from medusa_cuda.engines import gate
if gate.is_wanted():
    gate.decline("engine", "it is odd")
if len(sys.argv) == 1:
    subprocess.run([*sys.orig_argv, "child"], check=True)
    print("served")
"""


@pytest.mark.parametrize(
    ("medusa", "status", "log"),
    [
        ([], 0, ""),
        (["run", "none"], 0, "medusa: engine starts normally: it is odd.\n"),
        (
            ["run", "none", "--strict"],
            70,
            "medusa: engine cannot be restored, which ends a strict start: it is odd.\n",
        ),
    ],
)
def test_declining_says_one_line_for_all_processes(medusa, status, log):
    prefix = [MEDUSA, *medusa, "--"] if medusa else []
    done = subprocess.run(
        [*prefix, sys.executable, "-c", DECLINE], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr, done.stdout) == (status, log, "served\n" if status == 0 else "")


def test_settings_are_flattened_and_repeat():
    @dataclasses.dataclass
    class Settings:
        port: int
        sizes: list
        more: dict

    thing = Settings(80, [1, 2], {"ops": {"b", "a"}, "pass": object(), "host": "here"})
    assert identity.settings("s", thing, omit=["*.port", "s.more.h*"]) == {
        "s.sizes": "[1, 2]",
        "s.more.ops": "{a, b}",
        "s.more.pass": "<object object>",
    }


def test_the_weights_are_known_by_contents_and_not_by_place(make_model, tmp_path):
    def digest(folder):
        return identity.weights(identity.weight_files(folder))

    model = make_model()
    copy = shutil.copytree(model, tmp_path / "copy")
    assert digest(copy) == digest(model) != digest(make_model(seed=1))

    file = copy / "model.safetensors"
    data = bytearray(file.read_bytes())
    length = int.from_bytes(data[:8], "little")
    data[8 + length + json.loads(data[8 : 8 + length])["model.norm.weight"]["data_offsets"][1] - 1] ^= 1
    file.write_bytes(data)
    assert digest(copy) != digest(model)
    file.write_bytes(b"version https")
    with pytest.raises(ValueError, match="no safetensors header"):
        digest(copy)


def test_caches_carry_new_files_once_and_replace_none(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for folder in (old / "other", old / "kernel", new / "kernel"):
        folder.mkdir(parents=True)
    (old / "other/a.cubin").write_text("another model's")
    os.utime(old / "other/a.cubin", (0, 0))
    packer = caches.Caches({"triton": str(old)})
    files = {
        "k.cubin": "code",
        "k.json": "old",
        "lock": "",
        "__grp__k.json": '{"child_paths": {"k.cubin": "/old"}}',
    }
    for name, text in files.items():
        (old / "kernel" / name).write_text(text)
    (new / "kernel/k.json").write_text("new")

    caches.Caches({"triton": str(new)}).unpack(packer.pack())
    assert {path.name: path.read_text() for path in new.rglob("*") if path.is_file()} == {
        "k.cubin": "code",
        "k.json": "new",
        "__grp__k.json": json.dumps({"child_paths": {"k.cubin": str(new / "kernel/k.cubin")}}),
    }
    with tarfile.open(fileobj=io.BytesIO(packer.pack())) as again:
        assert again.getnames() == []


def test_caches_carry_no_weights_tokens_or_pipes(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    packer = caches.Caches({"all": str(tmp_path)})
    (tmp_path / "hub/models").mkdir(parents=True)
    for name in ("k.cubin", "model.safetensors", "hub/token", "hub/models/config.json"):
        (tmp_path / name).write_text("data")
    os.mkfifo(tmp_path / "pipe")
    with tarfile.open(fileobj=io.BytesIO(packer.pack())) as packed:
        assert packed.getnames() == ["all/k.cubin"]


def test_a_file_outside_the_caches_is_refused(tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("triton/../outside"), io.BytesIO())
    with pytest.raises(ValueError, match="not a file of a cache"):
        caches.Caches({"triton": str(tmp_path / "cache")}).unpack(packed.getvalue())
    assert list(tmp_path.iterdir()) == []
