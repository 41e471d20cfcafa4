"""The parts of SGLang's adapter that need no server."""

import itertools
import json
import subprocess
import sys
import time
import types
import weakref

import pytest
from conftest import MEDUSA

pytest.importorskip("sglang")

import torch
from sglang.srt.server_args import ServerArgs

from medusa_cuda.engines import gate, host_state, identity, patching
from medusa_cuda.sglang import _batches, _caches, _features, _lora, _memos, _seams, _warm_up


def python(folder, source, *medusa_arguments, arguments=()):
    (folder / "program.py").write_text(source)
    prefix = [MEDUSA, *medusa_arguments, "--"] if medusa_arguments else []
    command = [*prefix, sys.executable, "program.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900, check=False)


def test_without_medusa_the_plugin_imports_nothing_heavy(tmp_path):
    source = """
import importlib.metadata, os, sys
before = dict(os.environ)
importlib.metadata.entry_points(group="sglang.srt.plugins")["medusa"].load()()
print(sorted({"torch", "sglang"} & set(sys.modules)), before == os.environ)
"""
    assert python(tmp_path, source).stdout == "[] True\n"


KV_CACHE = """
import sys, types, torch
import medusa_cuda.torch as medusa
from medusa_cuda.sglang import _kv_cache

def config_from_budget(size):
    return types.SimpleNamespace(max_total_num_tokens=min(size // 10, int(sys.argv[2])))

torch.cuda.mem_get_info()
medusa.configure(most=sys.argv[2])
configurator = types.SimpleNamespace(config_from_budget=config_from_budget)
print(_kv_cache.settle(configurator, int(sys.argv[1]), 1000, is_speaker=True))
"""


@pytest.fixture(scope="module")
def archive_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv-cache")
    for most in ("1000", "50"):
        done = python(folder, KV_CACHE, "capture", "--no-check", "-o", most, arguments=["1000", most])
        assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize(
    ("most_tokens", "budget", "settled", "line"),
    [
        (1000, 2000, 1000, "the KV cache has 100 tokens, as at capture. A normal start would give it 200"),
        (1000, 980, 1000, "the KV cache has 100 tokens, as at capture. A normal start would give it 98"),
        (1000, 979, 979, "the KV cache had 100 tokens at capture, and now only 97 fit"),
        (50, 600, 1000, None),
    ],
)
def test_the_kv_cache_keeps_its_size_while_that_fits(archive_folder, most_tokens, budget, settled, line):
    done = python(
        archive_folder, KV_CACHE, "run", str(most_tokens), arguments=[str(budget), str(most_tokens)]
    )
    assert json.loads(done.stdout) == settled
    assert line in done.stderr if line else "KV cache" not in done.stderr


def test_a_release_without_a_seam_starts_normally(archive_folder):
    line = "this version has no sglang.renamed"
    source = """
import sglang
from medusa_cuda.sglang import _seams, register
_seams.IN_LAUNCHER = {'sglang:renamed': ()}
register()
register()
"""
    folder = archive_folder / "elsewhere"
    folder.mkdir(exist_ok=True)
    done = python(folder, source, "run", "../50")
    assert done.returncode == 0
    assert done.stderr.count("medusa: SGLang") == 1
    assert f"medusa: SGLang starts normally: {line}" in done.stderr
    captured = python(folder, source + "import time; time.sleep(600)", "capture", "-o", "new")
    assert captured.returncode != 0
    assert f"medusa: SGLang starts normally: {line}" in captured.stderr


@pytest.mark.parametrize(
    ("settings", "variables", "is_tried", "reason"),
    [
        ({"port": 1, "api_key": "k", "tp_size": 2, "random_seed": 3}, "SGLANG_HOST_IP", False, None),
        ({}, "SGLANG_SERVICE_NAME", False, None),
        ({"enable_lora": True, "speculative_algorithm": "EAGLE"}, "", False, None),
        ({}, "SGLANG_ENABLE_GRAPH_POOL_BORROW", False, None),
        ({"enable_fp32_lm_head": True}, "", False, None),
        ({"enable_hierarchical_cache": True}, "", False, "--enable-hierarchical-cache has not been tested"),
        ({"enable_hierarchical_cache": True}, "", True, None),
        ({"tp_size": 4, "attn_dp_size": 2, "ep_size": 4, "pp_size": 2, "nnodes": 2}, "", False, None),
        ({"dp_size": 2, "enable_nccl_nvls": True, "moe_a2a_backend": "deepep"}, "", False, None),
        ({"dcp_size": 2}, "", False, "--dcp-size has not been tested"),
        ({"enable_memory_saver": True}, "", True, "--enable-memory-saver is not supported"),
    ],
)
def test_only_features_that_answers_cannot_prove_are_declined(
    monkeypatch, settings, variables, is_tried, reason
):
    monkeypatch.setenv("MEDUSA_SGLANG_GIVEN_VARIABLES", variables)
    monkeypatch.setenv("MEDUSA_TRY_UNTESTED", str(int(is_tried)))
    found = _features.why_not_settings(ServerArgs(model_path="model", **settings))
    assert found is None if reason is None else found.startswith(reason)


def test_the_seams_are_there(monkeypatch):
    for_answers = (
        _seams.TOKENIZED,
        _seams.ABORT,
        _seams.SAMPLING,
        _seams.ADAPTER,
        _seams.RECEIVE,
        _seams.SEND,
        _seams.FORWARD,
    )
    optional = dict.fromkeys((*for_answers, _seams.LORA_BUFFERS, _seams.SERVER_UP[-1]), ())
    assert gate.missing_seam(_seams.IN_LAUNCHER | optional) is None
    assert _seams.missing_in_scheduler() is None
    monkeypatch.setitem(_seams._ATTRIBUTES, _seams.FULL_BACKEND, ("_renamed",))
    assert (
        _seams.missing_in_scheduler().cause == "this version's FullCudaGraphBackend has no attribute _renamed"
    )


def test_caches_go_where_this_start_has_them(monkeypatch, tmp_path):
    def caches_in(root, triton, jit):
        monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path / root))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / triton))
        monkeypatch.setenv("SGLANG_JIT_CACHE_DIR", str(tmp_path / jit))
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "none"))
        return _caches.find()

    captured = caches_in("old", "old/triton", "old/jit")
    time.sleep(0.05)  # files have a coarser clock
    for name in ("triton/a", "jit/b", "other/c"):
        (tmp_path / "old" / name).parent.mkdir(parents=True)
        (tmp_path / "old" / name).write_text(name)
    caches_in("new/root", "new/t", "new/j").unpack(captured.pack())
    files = {str(one.relative_to(tmp_path / "new")) for one in (tmp_path / "new").rglob("*") if one.is_file()}
    assert files == {"t/a", "j/b", "root/other/c"}


ROOMY = _batches.Limits(requests=512, prompt_tokens=4090, prefill_tokens=8192, pages=100_000, page_tokens=1)
TIGHT = [
    _batches.Limits(requests, prompt, prefill, tokens // page, page)
    for requests, prompt, prefill, tokens, page in itertools.product(
        (1, 7, 512), (1, 10, 4090), (2, 64, 8192), (128, 1024), (1, 2, 16, 64)
    )
]


def test_answers_fill_each_graph_exactly():
    for size in (1, 2, 160, 512):
        lengths = _batches.for_decode(size, ROOMY)
        assert len(lengths) == size
        assert max(lengths) > 256
    for tokens in (4, 4090, 4091, 8192):
        assert sum(_batches.for_prefill(tokens, ROOMY)) == tokens


@pytest.mark.parametrize("size", [1, 5, 64, 512])
def test_decode_answers_stay_within_the_limits(size):
    for limits in TIGHT:
        lengths = _batches.for_decode(size, limits)
        pages = sum(limits.pages_for(one + _batches.DECODE_STEPS) for one in lengths)
        assert pages <= limits.pages
        assert 1 <= min(lengths) <= max(lengths) <= limits.prompt_tokens
        # Prompts are shortened before a request is dropped, since the count chooses the graph.
        fitting = limits.pages // limits.pages_for(1 + _batches.DECODE_STEPS)
        assert len(lengths) == min(size, limits.requests, fitting)


@pytest.mark.parametrize("tokens", [4, 48, 8192])
def test_prefill_answers_stay_within_the_limits(tokens):
    for limits in TIGHT:
        lengths = _batches.for_prefill(tokens, limits)
        assert 1 <= len(lengths) <= limits.requests
        assert 1 <= min(lengths) <= max(lengths) <= limits.prompt_tokens
        assert sum(lengths) <= min(tokens, limits.prefill_tokens)
        assert sum(map(limits.pages_for, lengths)) <= limits.pages


def test_the_lists_name_settings_that_exist():
    names = [field.name for field in patching.find(_seams.FIELDS)(ServerArgs)]
    for pattern in (*_features.IRRELEVANT_SETTINGS, *_features._KNOWN_SETTINGS, *_features._UNSUPPORTED):
        assert any(identity.matches(name, [pattern]) for name in names), pattern


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda layer: None, None),
        (lambda layer: setattr(layer, "metadata", types.SimpleNamespace(splits=2)), None),
        (lambda layer: setattr(layer, "calls", 1), "layer.calls"),
        (lambda layer: setattr(layer, "plan", "new"), "layer.plan"),
        (lambda layer: delattr(layer, "calls"), "layer.calls"),
        (lambda layer: setattr(layer.metadata, "splits", 3), "layer.metadata.splits"),
        (lambda layer: layer.plans.update({(1, 2): 3}), "layer.plans"),
        (lambda layer: layer.plans.update(first=2), "layer.plans['first']"),
        (lambda layer: layer.seen.add(4), "layer.seen"),
        (lambda layer: layer.lengths.add_(1), "layer.lengths"),
    ],
)
def test_a_change_to_the_hosts_state_is_named(change, path):
    metadata = types.SimpleNamespace(splits=2)
    layer = types.SimpleNamespace(
        calls=0, metadata=metadata, plans={"first": 1}, seen=set(), lengths=torch.ones(3)
    )
    before = host_state.take({"layer": layer})
    change(layer)
    assert host_state.change_between(before, host_state.take({"layer": layer})) == path


def test_what_a_stage_adds_to_a_tensor_cache_is_taken_out():
    from sglang.kernels.ops.attention.fla.index import prepare_lens

    offsets = torch.tensor([0, 3, 7])
    earlier = prepare_lens(offsets)
    with _memos.put_back(_memos.find()):
        added = [weakref.ref(prepare_lens(offsets + shift)) for shift in range(20)]
        assert added[-1]() is not None
    assert [one() for one in added] == [None] * 20
    assert prepare_lens(offsets) is earlier


def test_the_slots_of_adapters_are_made_in_the_order_of_their_names():
    names = {f"layer{number:02}" for number in range(20)}
    pool, made = types.SimpleNamespace(target_modules=names), []
    _lora.make_buffers(lambda one: made.extend(one.target_modules - {"layer00"}), pool)
    assert made == sorted(names)[1:]
    assert pool.target_modules is names


def test_only_the_first_pauses_of_sglangs_own_warm_up_are_shortened(monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)

    def warm_up():
        for seconds in (3, *[1] * 6):
            time.sleep(seconds)

    def wait_and_warm_up(execute_warmup_func):
        execute_warmup_func()
        time.sleep(1)

    server = types.SimpleNamespace(_wait_and_warmup=wait_and_warm_up, _execute_server_warmup=warm_up)
    monkeypatch.setitem(sys.modules, _seams.WARM_UP.partition(":")[0], server)
    _warm_up.install()
    server._wait_and_warmup(execute_warmup_func=warm_up)
    assert pauses == [3, 0.02, 0.05, 0.1, 0.2, 0.4, 1, 1]
    pauses.clear()
    server._wait_and_warmup(execute_warmup_func=lambda: warm_up())
    assert pauses == [3, *[1] * 7]
