"""The parts of `medusa_cuda.engines` that need no engine."""

import concurrent.futures
import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import types
from pathlib import Path

import pytest
from conftest import MEDUSA

from medusa_cuda import api
from medusa_cuda.engines import answers, caches, gate, identity, opened, plugin, timing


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


ODD = "it is odd. Do without that to have starts restored, or run the engine without Medusa."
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
        (["run", "none"], 0, f"medusa: engine starts normally: {ODD}\n"),
        (
            ["run", "none", "--strict"],
            70,
            f"medusa: engine cannot be restored, which ends a strict start: {ODD}\n",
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


def test_caches_carry_no_weights_tokens_pipes_or_facts_about_the_node(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    packer = caches.Caches({"all": str(tmp_path)})
    (tmp_path / "hub/models").mkdir(parents=True)
    for name in (
        "k.cubin",
        "model.safetensors",
        "gpu_p2p_access_cache_for_0.json",
        "hub/token",
        "hub/models/config.json",
    ):
        (tmp_path / name).write_text("data")
    os.mkfifo(tmp_path / "pipe")
    with tarfile.open(fileobj=io.BytesIO(packer.pack())) as packed:
        assert packed.getnames() == ["all/k.cubin"]


def test_caches_carry_no_file_that_holds_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("S3_SECRET_ACCESS_KEY", "from-a-variable")
    monkeypatch.setenv("REDIS_URL", 'redis://me:in-a-"url@host/0')
    settings = {
        "watermark.key": "1234567890",
        "api_key": "[first-key, second-key]",
        "max_tokens": "4096000000",
    }
    packer = caches.Caches({"all": str(tmp_path)})
    for name in ('in-a-\\"url', "from-a-variable", "1234567890", "second-key", "4096000000"):
        (tmp_path / name).write_text(f"factors: {name}")
    with tarfile.open(fileobj=io.BytesIO(packer.pack(identity.secrets(settings)))) as packed:
        assert packed.getnames() == ["all/4096000000"]


def test_a_file_outside_the_caches_is_refused(tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("triton/../outside"), io.BytesIO())
    with pytest.raises(ValueError, match="not a file of a cache"):
        caches.Caches({"triton": str(tmp_path / "cache")}).unpack(packed.getvalue())
    assert list(tmp_path.iterdir()) == []


def write_old(folder, files):
    """Writes files as an earlier start would have left them."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (0, 0))


@pytest.fixture
def library(monkeypatch):
    """Stands in for the library in a recording start, and keeps what it is told."""
    told = types.SimpleNamespace(mode=api.Mode.RECORD, conditions={}, caches={}, failures=[])
    monkeypatch.setattr(api, "get_mode", lambda: told.mode)
    monkeypatch.setattr(api, "put_condition", told.conditions.__setitem__)
    monkeypatch.setattr(api, "get_condition", told.conditions.get)
    monkeypatch.setattr(api, "fail_later_stages", told.failures.append)
    monkeypatch.setattr(api, "note_cache", lambda name, *, was_filled: told.caches.update({name: was_filled}))
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that it is put back after the test
    monkeypatch.delenv("TRITON_CACHE_DIR")
    return told


def carried_names(library):
    with tarfile.open(fileobj=io.BytesIO(library.conditions["compile-caches#files"])) as packed:
        return sorted(packed.getnames())


def test_only_a_new_file_makes_a_start_cold(library, tmp_path):
    write_old(tmp_path, {"vllm/index": "first", "own/k.so": "code"})
    folders = {name: str(tmp_path / name) for name in ("vllm", "triton", "own", "fixed")}
    recording = caches.Caches(folders, {"own": "OWN_CACHE"})
    write_old(
        tmp_path, {"vllm/index": "written again", "vllm/7.log": "text", "vllm/a.lock": "7", "vllm/b": ""}
    )
    write_old(tmp_path, {"own/tmp.7/k.so": "unfinished", "triton/k/k.cubin": "code"})
    recording.save()
    assert library.caches == {"VLLM_CACHE_ROOT": False, "TRITON_HOME": True, "OWN_CACHE": False, None: False}


def test_a_warm_start_carries_what_another_process_read(library, tmp_path):
    write_old(tmp_path, {"used/k.so": "code", "used/k.json": "{}", "another-model/k.so": "code"})
    recording = caches.Caches({"jit": str(tmp_path)})
    subprocess.run(["cat", tmp_path / "used/k.so"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["ls", "-lR", tmp_path], check=True, stdout=subprocess.DEVNULL)
    recording.save()
    assert carried_names(library) == ["jit/used/k.json", "jit/used/k.so"]


def test_a_folder_that_cannot_be_watched_counts_as_opened(tmp_path):
    watch = opened.OpenedFolders([str(tmp_path), str(tmp_path / "gone")])
    assert watch.so_far() == {str(tmp_path / "gone")}
    watch.close()


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def tuned(library, tmp_path, monkeypatch):
    """Makes an archive with a tuner's choice in the cache of that name, and turns to restoring."""

    def capture(cache):
        recording = caches.Caches({cache: str(tmp_path / "capture")})
        (tmp_path / "capture").mkdir()
        (tmp_path / "capture/choice").write_text("the capture's")
        (tmp_path / "capture/same").write_text("same")
        recording.save()
        library.mode = api.Mode.RESTORE

    monkeypatch.setattr(os, "environ", dict(os.environ))
    return capture


@pytest.mark.parametrize(
    ("cache", "variable", "inner"),
    [("vllm", "VLLM_CACHE_ROOT", ""), ("triton", "TRITON_HOME", ".triton/cache")],
)
def test_a_restore_uses_the_captures_tuning_and_replaces_no_file(
    library, tuned, tmp_path, cache, variable, inner
):
    tuned(cache)
    pods = {"choice": "the pod's", "same": "same", "other": "other"}
    write_old(tmp_path / "pod", pods)
    for _ in range(2):
        caches.Caches({cache: str(tmp_path / "pod")}).restore()
        (own,) = (tmp_path / "pod").glob("medusa-*")
        assert os.environ.pop(variable) == str(own)
        assert texts_in(own / inner) == {"choice": "the capture's", "same": "same"}
        assert texts_in(tmp_path / "pod") == pods
        (own / inner / "choice").write_text("the engine has written this")
    assert library.failures == []


def test_a_cache_whose_files_agree_stays_where_it_is(library, tuned, tmp_path):
    tuned("vllm")
    write_old(tmp_path / "pod", {"same": "same", "other": "other"})
    before = dict(os.environ)
    caches.Caches({"vllm": str(tmp_path / "pod")}).restore()
    assert texts_in(tmp_path / "pod") == {"choice": "the capture's", "same": "same", "other": "other"}
    assert (tmp_path / "pod/same").stat().st_mtime == 0
    assert os.environ == before
    assert library.failures == []


def test_a_cache_that_cannot_hold_the_captures_files_is_a_miss(library, tuned, tmp_path):
    tuned("fixed")
    write_old(tmp_path, {"pod/choice": "the pod's", "file": ""})
    caches.Caches({"fixed": str(tmp_path / "pod")}).restore()
    caches.Caches({"fixed": str(tmp_path / "file/cache")}).restore()
    assert "pod/choice is not the file that the capture used, and no variable moves" in library.failures[0]
    assert "cannot be unpacked" in library.failures[1]
    assert texts_in(tmp_path / "pod") == {"choice": "the pod's"}


@pytest.mark.parametrize("was_kept", [False, True])
def test_tritons_cache_is_kept_in_place_if_it_was_at_capture(library, tmp_path, was_kept):
    recording = caches.Caches({"triton": str(tmp_path / "capture")})
    if was_kept:
        recording.keep_triton_in_place()
        assert os.environ.pop("TRITON_CACHE_DIR") == str(tmp_path / "capture")
    recording.save()
    library.mode = api.Mode.RESTORE
    caches.Caches({"triton": str(tmp_path / "pod")}).keep_triton_in_place()
    assert os.environ.get("TRITON_CACHE_DIR") == (str(tmp_path / "pod") if was_kept else None)


def test_token_sequences_repeat_and_share_no_prefix():
    sequences = [answers.tokens(number, 20, 50) for number in range(200)]
    assert {token for one in sequences for token in one} == set(range(50))
    assert len({one[0] for one in sequences[:50]}) == 50
    assert len({tuple(one[:8]) for one in sequences}) == 200
    assert answers.tokens(7, 5, 50) == sequences[7][:5]


@pytest.mark.parametrize(
    ("is_wanted", "own_failure", "peers_failure", "given", "line"),
    [
        (False, None, None, [], ""),
        (True, None, None, [("0", True), ("1", False), ("2", False)], ""),
        (True, 0, None, [], "none of its answers: MemoryError('here')"),
        (True, None, 1, [("0", True)], "only its first 1 answers: there"),
    ],
)
def test_answers_end_where_any_rank_fails(
    monkeypatch, capfd, is_wanted, own_failure, peers_failure, given, line
):
    import medusa_cuda.torch as medusa

    events, handed_in = [], []
    monkeypatch.setattr(medusa, "begin_answers", lambda: is_wanted)
    monkeypatch.setattr(medusa, "answer", lambda key, _, *, eager: handed_in.append((key, eager)))

    def batches():
        try:
            for number in range(3):
                if number == own_failure:
                    raise MemoryError("here")
                yield answers.Answer(str(number), [0.5], is_eager=number == 0)
        finally:
            events.append("cleaned up")

    generator = batches()
    answers.give("engine", generator, lambda own: [own, "there" if len(handed_in) == peers_failure else None])
    assert handed_in == given
    assert events == ["cleaned up"] * is_wanted
    expected = f"medusa: engine could not run a batch, so capture compares {line}\n" if line else ""
    assert capfd.readouterr().err == expected


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_fails_before_a_value_is_shared_leaves_all_ranks_in_step(monkeypatch, failing):
    import medusa_cuda.torch as medusa

    handed_in, values, meeting = [], [None, None], threading.Barrier(2, timeout=20)
    monkeypatch.setattr(medusa, "begin_answers", lambda: True)
    monkeypatch.setattr(medusa, "answer", lambda key, numbers, *, eager: handed_in.append((key, numbers)))

    def run(rank):
        def gather(value):
            values[rank] = value
            meeting.wait()
            seen = list(values)
            meeting.wait()
            return seen

        def batches():
            yield answers.Answer("first", answers.share(rank + 0.5, gather))
            if rank == failing:
                raise MemoryError("here")
            yield answers.Answer("second", answers.share(rank + 2.5, gather))

        return answers.give("engine", batches(), gather), gather(f"next of {rank}")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(2))) == [(False, ["next of 0", "next of 1"])] * 2
    assert handed_in == [("first", [0.5, 1.5])] * 2


def test_ranks_begin_empty_stages_in_the_place_of_those_that_they_lack(monkeypatch):
    from medusa_cuda.engines import lockstep

    own = [["a", "b"], ["a", "b", "draft"], ["first", "a", "b"]]
    begun = [[] for _ in own]
    values, meeting, local = [None] * len(own), threading.Barrier(len(own), timeout=20), threading.local()
    monkeypatch.setattr(lockstep.medusa, "stage", lambda name, _: begun[local.rank].append((name, "empty")))

    def gather(value):
        values[local.rank] = value
        meeting.wait()
        seen = list(values)
        meeting.wait()
        return seen

    def run(rank):
        local.rank, turns = rank, lockstep.Turns(gather)
        for name in own[rank]:
            begun[rank].append((turns.take(name), "own"))
        turns.finish()

    with concurrent.futures.ThreadPoolExecutor(len(own)) as pool:
        list(pool.map(run, range(len(own))))
    names = [[name for name, _ in one] for one in begun]
    assert names[0] == names[1] == names[2]
    assert len(set(names[0])) == len(names[0])  # no two stages may have one name
    assert [[name.partition("#")[0] for name, kind in one if kind == "own"] for one in begun] == own


def test_one_rank_says_that_an_exchange_beyond_nccl_makes_the_passes_run(capfd):
    engine = plugin.Engine("Toy", "toy", (), (), (), ())
    ranks = [plugin.Start(engine, lambda own: [own] * 2, lambda rank=rank: rank == 0) for rank in range(2)]
    assert [one.can_skip_passes(None) for one in ranks] == [True, True]
    assert [one.can_skip_passes("DeepEP") for one in ranks] == [False, False]
    [line] = capfd.readouterr().err.splitlines()
    assert "Medusa cannot restore DeepEP" in line


def test_a_restore_writes_through_no_link(library, tuned, tmp_path):
    tuned("vllm")
    (tmp_path / "pod").mkdir()
    (tmp_path / "pod/choice").symlink_to(tmp_path / "elsewhere")
    caches.Caches({"vllm": str(tmp_path / "pod")}).restore()
    assert (tmp_path / "pod/choice").is_symlink()
    assert not (tmp_path / "elsewhere").exists()
    assert (Path(os.environ["VLLM_CACHE_ROOT"]) / "choice").read_text() == "the capture's"
