"""Stock `vllm serve` on the emulator. A restored start must give a normal one's answers, bit for bit."""

import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

PREFIX = Path(sys.prefix)
BENCH = {
    "HOME": PREFIX / "home",  # its compile caches last from one run of the tests to the next
    "XDG_CACHE_HOME": None,
    "VLLM_NO_USAGE_STATS": 1,
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_USE_LAYERNAME": 0,
    "VLLM_USE_FLASHINFER_SAMPLER": 0,
    "TRITON_LIBCUDA_PATH": PREFIX / "lib",
    "TRITON_PTXAS_BLACKWELL_PATH": PREFIX / "bin/ptxas",
    "MEDUSA_EMULATOR_PTX_DIRECTORY": PREFIX / "vllm-ptx",
    "MEDUSA_EMULATOR_MEMORY": "1536M",  # vLLM keeps about 1 GiB free
    "MEDUSA_EMULATOR_THREADS": 1,
    "OMP_NUM_THREADS": 1,
}
SIZES = {"prefill_cudagraph_capture_token_sizes": [2, 8], "decode_cudagraph_capture_request_sizes": [1, 2]}
SMALL = [
    *("--max-model-len", 32, "--max-num-batched-tokens", 32, "--max-num-seqs", 2),
    *("--compilation-config", json.dumps(SIZES)),
]
GRAPHS = {"piecewise/8": 3, "piecewise/2": 3, "full/2x2": 1, "full/1x1": 1}
FIRST_WARM_UP = "warm-up/piecewise/8"  # it creates the buffer for the full graphs' output


def ask(client):
    """Prompts for each piecewise graph and for none, decoding in each full graph, and seeded sampling."""
    return [
        client.complete([5, 6, 7, 8, 9]),
        client.complete([30, 31]),
        client.complete(list(range(40, 52))),
        client.complete([60, 61, 62], temperature=1.0, seed=7),
        # Which steps the two share depends on timing, and so may the last bits of their probabilities.
        [tokens for tokens, _ in client.complete([[70, 71, 72], [80, 81, 82]], max_tokens=12)],
    ]


@pytest.fixture(scope="module")
def serve(make_server):
    def make(model, *arguments, **variables):
        # vLLM names its compile cache after the model's path.
        server = make_server(
            [PREFIX / "bin/vllm", "serve", "model", *SMALL, *arguments], ask, **BENCH | variables
        )
        (server.folder / "model").symlink_to(model)
        return server

    return make


def captured(server):
    return SimpleNamespace(server=server, normal=server.normal(), capture=server.capture())


def assert_restored(start, rank=0):
    outcomes = start.outcomes(rank)
    assert {name: start.stages[rank][name]["graphs"] for name in GRAPHS} == GRAPHS, outcomes
    assert outcomes["kv-cache-size"] == "restored"
    assert all(one == "restored" for name, one in outcomes.items() if not name.startswith("warm-up/")), (
        outcomes
    )
    assert set(outcomes.values()) == {"restored", "always_runs"}
    assert outcomes["warm-up/full/1x1"] == "restored"


def cache_tokens(start):
    return int(re.search(r"GPU KV cache size: ([\d,]+) tokens", start.log)[1].replace(",", ""))


@pytest.fixture(scope="module")
def default(serve, make_model):
    return captured(serve(make_model()))


def test_the_answers_tell_prompts_apart_and_capture_ends_by_itself(default):
    assert len({str(answer) for answer in default.normal.answers}) == len(default.normal.answers)
    assert default.normal.lines() == []
    assert [line.split('"')[1] for line in default.capture.lines("always runs:")] == [FIRST_WARM_UP]
    assert default.capture.lines("warning") == []


def test_a_new_pod_restores_and_compiles_nothing(default, tmp_path):
    def compiled(home):
        return {path.name for path in home.rglob("*") if path.suffix in (".cubin", ".so")}

    # Compiling a Triton kernel or its launcher would fail.
    (tmp_path / "ptxas").write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec {PREFIX}/bin/ptxas "$1"\n')
    (tmp_path / "ptxas").chmod(0o755)
    (tmp_path / "home").mkdir()
    (tmp_path / "tmp").mkdir()
    start = default.server.restore(
        HOME=tmp_path / "home",
        TORCHINDUCTOR_CACHE_DIR=tmp_path / "tmp",
        TRITON_PTXAS_BLACKWELL_PATH=tmp_path / "ptxas",
        CC="/bin/false",
        VLLM_SERVICE_HOST="127.0.0.1",
        VLLM_PORT_8000_TCP_PORT=8000,
    )
    assert_restored(start)
    assert start.answers == default.normal.answers
    assert compiled(tmp_path / "home")
    # A token takes 1 KiB, and the PyTorch package has cuBLAS workspaces of its own.
    assert cache_tokens(start) == pytest.approx(cache_tokens(default.normal), abs=32 << 10)
    (line,) = start.lines("time to first token")
    whole, until_ready, request = map(float, re.findall(r"([\d.]+) s", line))
    assert until_ready > sum(stage["seconds"] for stage in start.stages[0].values())
    assert request > 0
    assert whole == pytest.approx(until_ready + request, abs=0.02)


def test_other_weights_are_a_miss(default, serve, make_model):
    other = serve(make_model(seed=1))
    shutil.copy(default.server.archive, other.archive)
    start = other.restore()
    assert start.outcomes()["kv-cache-size"] == "config_changed"
    assert "restored" not in start.outcomes().values()
    (line,) = start.lines("runs normally")
    assert "weights" in line
    assert start.answers != default.normal.answers


def test_a_pass_that_changes_the_model_always_runs(default):
    arguments = ["capture", "--no-check", "-o", "counting.medusa"]
    start = default.server.until_exit(arguments, DISTURB_HOST=1)
    assert start.status == 0
    changing = start.lines("always runs: its forward pass changes model.passes")
    assert [line.split('"')[1] for line in changing] == ["piecewise/8", "piecewise/2"]
    assert start.lines('"full/1x1" restores')


def test_an_unsupported_feature_starts_normally_and_ends_a_capture(default):
    start = default.server.restore("--profiler-config", '{"profiler": "cuda"}')
    assert start.lines("normally") == ["vLLM starts normally: Medusa does not support profiling."]
    assert start.stages == ()
    assert start.answers == default.normal.answers

    refused = default.server.until_exit(["capture", "-o", "none.medusa"], "--enable-lora")
    assert refused.status != 0
    assert refused.lines("Medusa does not support LoRA")
    assert not (default.server.folder / "none.medusa").exists()


@pytest.fixture(scope="module")
def two_ranks(serve, make_model):
    return captured(serve(make_model(), "--tensor-parallel-size", 2, MEDUSA_EMULATOR_DEVICES=2))


def test_two_ranks_restore_with_the_custom_all_reduce(two_ranks):
    start = two_ranks.server.restore()
    assert "CUSTOM" in start.log
    assert re.search(r'"setting all_reduce": .*multicast', two_ranks.server.inspect())
    assert two_ranks.capture.lines("warning") == []
    assert_restored(start, 0)
    assert_restored(start, 1)
    assert start.answers == two_ranks.normal.answers


def test_two_ranks_capture_the_rest_after_a_miss_on_one(two_ranks):
    """The new graphs must take the all-reduce table's rows after those of the restored ones."""
    start = two_ranks.server.restore(DISTURB_STAGE="full/2x2")
    assert [start.outcomes(rank)["piecewise/2"] for rank in (0, 1)] == ["restored", "restored"]
    assert [start.outcomes(rank)["full/2x2"] for rank in (0, 1)] == ["peer_miss", "condition_failed"]
    assert start.answers == two_ranks.normal.answers


@pytest.fixture(scope="module")
def fixed_cache(serve, make_model):
    model = make_model(architectures=["Qwen3ForCausalLM"], model_type="qwen3", head_dim=64, dtype="bfloat16")
    options = ("--no-enable-extensible-kv-cache", "--attention-backend", "TRITON_ATTN")
    return captured(serve(model, *options))


def test_a_cache_of_fixed_size_restores_without_the_trial_capture(fixed_cache):
    start = fixed_cache.server.restore()
    assert_restored(start)
    assert start.outcomes()["graph-memory-estimate"] == "restored"
    assert fixed_cache.capture.lines("warning") == []
    assert cache_tokens(start) == cache_tokens(fixed_cache.capture)
    assert start.answers == fixed_cache.normal.answers
    late = "JIT compilation during inference"
    assert start.log.count(late) == fixed_cache.normal.log.count(late)


def test_a_cache_that_no_longer_fits_is_measured_again(fixed_cache):
    start = fixed_cache.server.restore(DISTURB_MEMORY=64 << 20)
    assert start.outcomes()["kv-cache-size"] == "condition_failed"
    assert start.lines("fit now")
    assert cache_tokens(start) < cache_tokens(fixed_cache.capture)
    assert start.answers == fixed_cache.normal.answers
