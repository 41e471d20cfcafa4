"""Stock `vllm serve` on the emulator. A restored start must give a normal one's answers, bit for bit."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import on_emulator
import pytest
from conftest import HIGH_ADDRESSES, MEDUSA, MODELS

PREFIX = Path(sys.prefix)
BENCH = on_emulator.VARIABLES | {
    "HOME": PREFIX / "home",  # its compile caches last from one run of the tests to the next
    "XDG_CACHE_HOME": None,
    "TRITON_CACHE_DIR": None,
    "MEDUSA_EMULATOR_UNTIDY": 1,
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
EAGER_ANSWERS = 2
PROBE = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); from conftest import Client; " + (
    "print(Client({port}).complete([5, 6, 7]))"
)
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


def empty_home(folder):
    return {"HOME": folder, "TORCHINDUCTOR_CACHE_DIR": folder / "inductor"}


def captured(server, *options):
    """The normal start comes second, so that capture is the first to use the caches."""
    capture = server.capture(options=options)
    evidence = json.loads(server.inspect())["evidence"]
    return SimpleNamespace(server=server, capture=capture, evidence=evidence, normal=server.normal())


def always_running(capture):
    return [line.split('"')[1] for line in capture.lines("always runs:")]


def assert_proved(captured, ranks=1):
    """No false alarm: every graph is saved, answers reached them all, and nothing needed explaining."""
    evidence = captured.evidence
    assert always_running(captured.capture) == [FIRST_WARM_UP]
    assert evidence["graphs"] == evidence["graphs_reached_by_answers"] == ranks * sum(GRAPHS.values())
    assert evidence["answers"] == ranks * (len(GRAPHS) + EAGER_ANSWERS)
    assert evidence["starts"] <= 3
    assert evidence["memory_bytes"] > 0
    assert captured.capture.lines("warning") == []


def assert_restored(start, rank=0, early_stages=("compiled-model", "profiling-pass")):
    outcomes = start.outcomes(rank)
    assert {name: start.stages[rank][name]["graphs"] for name in GRAPHS} == GRAPHS, outcomes
    assert outcomes["kv-cache-size"] == "restored"
    assert outcomes.keys() >= set(early_stages)
    assert all(one == "restored" for name, one in outcomes.items() if not name.startswith("warm-up/")), (
        outcomes
    )
    assert set(outcomes.values()) == {"restored", "always_runs"}
    assert outcomes["warm-up/full/1x1"] == "restored"


def steps(start):
    """With DISTURB_WATCH: the steps that the start took up to the end of its profiling, each named once."""
    taken = re.findall(r"step done: (\w+)", start.log)
    return [step for step, _ in itertools.groupby(taken[: taken.index("profile")])]


def cache_tokens(start):
    """Of a capture's starts, it takes the last."""
    return int(re.findall(r"GPU KV cache size: ([\d,]+) tokens", start.log)[-1].replace(",", ""))


@pytest.fixture(scope="module")
def default(serve, make_model, tmp_path_factory):
    """It is captured from empty caches, with a probe, and with a tuner whose choice changes every result."""
    server = serve(make_model(), DISTURB_TUNER=1, **empty_home(tmp_path_factory.mktemp("home")))
    probe = shlex.join([sys.executable, "-c", PROBE])
    return captured(server, "--ready-url", "http://127.0.0.1:{port}/health", "--probe", probe)


def test_the_answers_tell_prompts_apart_and_capture_ends_by_itself(default):
    assert len({str(answer) for answer in default.normal.answers}) == len(default.normal.answers)
    assert default.normal.lines() == []


def test_a_cold_capture_records_a_warm_start_and_its_answers_reach_every_graph(default):
    assert_proved(default)
    assert default.evidence["starts"] == 3
    assert default.evidence["probe_bytes"] > 0


def test_a_fault_that_only_an_answer_shows_makes_its_stage_run(default):
    start = default.server.until_exit(["capture", "-o", "faulty.medusa"], DISTURB_LIBRARY=2)
    assert start.status == 0, start.log[-8000:]
    assert sorted(always_running(start)) == ["full/2x2", FIRST_WARM_UP]
    assert start.lines('"full/2x2" always runs: answer "full/2x2" differed')
    assert start.lines('"full/1x1" restores')


@pytest.mark.skipif("MEDUSA_LAST_RELEASE" not in os.environ, reason="scripts/test release provides it")
def test_an_archive_of_the_last_release_restores(default, serve, tmp_path):
    release = Path(os.environ["MEDUSA_LAST_RELEASE"])
    server = serve((default.server.folder / "model").resolve(), **default.server.variables | HIGH_ADDRESSES)
    capture = ["capture", "--no-check", "-o", server.archive]
    old = server.until_exit(capture, medusa=release / "bin/medusa", PYTHONPATH=release / "python")
    assert old.status == 0, old.log[-8000:]
    assert "no answers were compared" in subprocess.check_output(
        [MEDUSA, "inspect", server.archive], text=True
    )

    # That release did not carry a file that only another process read.
    shutil.copytree(server.variables["HOME"] / ".cache/vllm/tuner", tmp_path / ".cache/vllm/tuner")
    start = server.restore(CC="/bin/false", **empty_home(tmp_path))
    assert_restored(start, early_stages=())
    assert start.answers == default.normal.answers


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
        DISTURB_WATCH=1,
        VLLM_SERVICE_HOST="127.0.0.1",
        VLLM_PORT_8000_TCP_PORT=8000,
    )
    assert_restored(start)
    assert start.answers == default.normal.answers
    assert compiled(tmp_path / "home")
    assert steps(start) == ["kernels", "weights"]
    # A token takes 1 KiB, and the PyTorch package has cuBLAS workspaces of its own.
    assert cache_tokens(start) == pytest.approx(cache_tokens(default.normal), abs=32 << 10)
    (line,) = start.lines("time to first token")
    whole, until_ready, request = map(float, re.findall(r"([\d.]+) s", line))
    assert until_ready > sum(stage["seconds"] for stage in start.stages[0].values())
    assert request > 0
    assert whole == pytest.approx(until_ready + request, abs=0.02)


def test_tracing_and_the_pass_can_be_turned_back_on(default, tmp_path):
    start = default.server.restore(
        MEDUSA_PLAN_OFF="compiled,profiling", DISTURB_WATCH=1, **empty_home(tmp_path)
    )
    assert steps(start) == ["weights", "kernels", "trace", "forward"]
    assert_restored(start)
    assert start.answers == default.normal.answers


def test_a_trace_that_cannot_be_loaded_is_made_again(default, tmp_path):
    start = default.server.restore(DISTURB_ARTIFACTS=1, DISTURB_WATCH=1, **empty_home(tmp_path))
    assert start.lines("traces the model as in a normal start: EOFError")
    assert steps(start) == ["weights", "kernels", "trace"]
    assert_restored(start)
    assert start.answers == default.normal.answers


def test_a_cache_with_another_tuning_is_left_as_it_is(default, tmp_path):
    choice = tmp_path / ".cache/vllm/tuner/choice"
    choice.parent.mkdir(parents=True)
    choice.write_text("3")
    start = default.server.restore(**empty_home(tmp_path))
    assert start.lines("is not the file that the capture used")
    assert choice.read_text() == "3"
    assert_restored(start)
    assert start.answers == default.normal.answers


def test_a_change_to_code_that_only_dynamo_reads_is_a_miss(default, tmp_path):
    start = default.server.restore(DISTURB_SOURCE=tmp_path, DISTURB_WATCH=1, **empty_home(tmp_path))
    assert start.lines("the source of vllm.model_executor.layers.utils has changed")
    assert steps(start)[0] == "weights"
    assert "restored" not in start.outcomes().values()


def test_a_hook_that_another_plugin_adds_to_the_model_is_a_miss(default):
    start = default.server.restore(DISTURB_HOOK=1, DISTURB_WATCH=1)
    assert steps(start)[-2:] == ["trace", "forward"]
    assert start.lines("_forward_hooks is new since capture")
    assert all(start.outcomes()[name] != "restored" for name in GRAPHS)


def test_other_weights_are_a_miss(default, serve, make_model):
    other = serve(make_model(seed=1))
    shutil.copy(default.server.archive, other.archive)
    start = other.restore()
    assert start.outcomes()["compiled-model"] == "config_changed"
    assert "restored" not in start.outcomes().values()
    (line,) = start.lines("runs normally")
    assert "the model's weights are not those of the capture. Undo the change" in line
    start.assert_metrics("config_changed")
    assert start.answers != default.normal.answers


def test_state_that_a_pass_leaves_is_restored_or_makes_it_run(default, serve):
    server = serve((default.server.folder / "model").resolve(), **default.server.variables, DISTURB_HOST=1)
    (line,) = server.capture().lines("changes model.")
    assert line == 'stage "piecewise/2" always runs: its forward pass changes model.seen'
    start = server.restore()
    assert start.outcomes()["piecewise/8"] == start.outcomes()["full/1x1"] == "restored"
    assert start.answers == server.normal().answers != default.normal.answers


def test_an_unsupported_feature_starts_normally_and_ends_a_capture(default):
    start = default.server.restore("--profiler-config", '{"profiler": "cuda"}')
    (line,) = start.lines("normally")
    assert line.startswith(
        "vLLM starts normally: Medusa does not support profiling (--profiler-config.profiler), since"
    )
    assert start.stages == ({},)
    assert start.declined == ({"reason": "unsupported", "message": line.partition("normally: ")[2]},)
    start.assert_metrics("unsupported")
    assert start.answers == default.normal.answers

    refused = default.server.until_exit(["capture", "-o", "none.medusa"], "--enable-sleep-mode")
    assert refused.status != 0
    assert refused.lines("Medusa does not support sleep mode (--enable-sleep-mode)")
    assert "does not support sleep mode" in refused.lines("capture failed")[0]
    assert not (default.server.folder / "none.medusa").exists()


@pytest.fixture(scope="module")
def two_ranks(serve, make_model):
    return captured(serve(make_model(), "--tensor-parallel-size", 2, MEDUSA_EMULATOR_DEVICES=2))


def test_two_ranks_restore_with_the_custom_all_reduce(two_ranks, tmp_path):
    start = two_ranks.server.restore(**empty_home(tmp_path))
    assert "CUSTOM" in start.log
    assert re.search(r'"setting all_reduce": ', two_ranks.server.inspect())
    assert_proved(two_ranks, ranks=2)
    assert_restored(start, 0)
    assert_restored(start, 1)
    start.assert_metrics()
    assert start.answers == two_ranks.normal.answers


def test_two_ranks_capture_the_rest_after_a_miss_on_one(two_ranks):
    """The new graphs must take the all-reduce table's rows after those of the restored ones."""
    start = two_ranks.server.restore(DISTURB_STAGE="full/2x2")
    assert [start.outcomes(rank)["piecewise/2"] for rank in (0, 1)] == ["restored", "restored"]
    assert [start.outcomes(rank)["full/2x2"] for rank in (0, 1)] == ["peer_miss", "condition_failed"]
    start.assert_metrics("peer_miss", "condition_failed")
    assert start.answers == two_ranks.normal.answers


@pytest.fixture(scope="module")
def fixed_cache(serve, make_model, tmp_path_factory):
    """vLLM compiles this model ahead of time, so its cold and warm starts differ most."""
    model = make_model(**MODELS["qwen3"])
    options = ("--no-enable-extensible-kv-cache", "--attention-backend", "TRITON_ATTN")
    return captured(serve(model, *options, **empty_home(tmp_path_factory.mktemp("home"))))


def test_a_cache_of_fixed_size_restores_without_the_trial_capture(fixed_cache, tmp_path):
    start = fixed_cache.server.restore(CC="/bin/false", DISTURB_WATCH=1, **empty_home(tmp_path))
    assert steps(start) == ["kernels", "weights"]
    assert_restored(start)
    assert start.outcomes()["graph-memory-estimate"] == "restored"
    assert_proved(fixed_cache)
    assert cache_tokens(start) == cache_tokens(fixed_cache.capture)
    assert start.answers == fixed_cache.normal.answers
    late = "JIT compilation during inference"
    assert start.log.count(late) == fixed_cache.normal.log.count(late)


def test_a_cache_that_no_longer_fits_is_measured_again(fixed_cache):
    start = fixed_cache.server.restore(DISTURB_MEMORY=64 << 20)
    assert start.outcomes()["profiling-pass"] == "restored"
    assert start.outcomes()["kv-cache-size"] == "condition_failed"
    assert start.lines("fit now")
    start.assert_metrics("condition_failed")
    assert cache_tokens(start) < cache_tokens(fixed_cache.capture)
    assert start.answers == fixed_cache.normal.answers
