"""Stock SGLang on the emulator: the same tokens from a normal start and a restored one."""

import itertools
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

sglang = pytest.importorskip("sglang")

PREFIX = Path(sys.prefix)
# PyTorch's TCP store would listen on every interface. A file store needs a new file at each start.
NEW_STORE = ["sh", "-c", 'SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE="file://$PWD/store.$$" exec "$@"', "sh"]
LAUNCH_SERVER = [sys.executable, "-m", "sglang.launch_server"]
SERVE = [PREFIX / "bin/sglang", "serve"]
SETTINGS = [
    *("--attention-backend", "triton", "--sampling-backend", "pytorch", "--grammar-backend", "none"),
    *("--cuda-graph-bs-decode", "2", "5", "6", "8", "--cuda-graph-bs-prefill", "16", "--nccl-port", "1"),
    *("--max-running-requests", "8", "--mem-fraction-static", "0.3", "--max-total-tokens", "1024"),
]
SEED = ("--random-seed", "7")  # captures go without, and so draw their own
MODELS = {one.stem for one in (Path(sglang.__file__).parent / "srt/models").glob("*.py")}
BENCH = {
    "PATH": f"{PREFIX}/bin:{os.environ['PATH']}",
    "CUDA_HOME": PREFIX / "toolkit",
    "HOME": PREFIX / "home",  # keeps the compile caches from one run of the tests to the next
    "NVCC_APPEND_FLAGS": "-gencode=arch=compute_120,code=compute_120",
    "OMP_NUM_THREADS": 1,
    "SGLANG_DISABLED_MODEL_ARCHS": ",".join(MODELS - {"llama", "qwen3"}),
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": 0,
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_LOG_DECODE_GRAPH_KEY": 1,
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": 1,
    "TRITON_LIBCUDA_PATH": PREFIX / "lib",
    "TRITON_PTXAS_BLACKWELL_PATH": PREFIX / "bin/ptxas",
}
ALL_RESTORED = {
    "kv-cache": "restored",
    "prefill": "always_runs",
    "decode/8": "always_runs",
    "decode/6": "restored",
    "decode/5": "restored",
    "decode/2": "restored",
    "compile-caches": "restored",
}


def ask(client):
    """Each size of decode graph, a padded one, a prefill with and without a graph, and random sampling."""
    short = [[first, first + 50] for first in range(10, 30)]
    batches = [short[:2], short[2:7], short[7:13], short[13:], [list(range(100, 130))]]
    return [*map(client.complete, batches), client.complete([[90, 91]], temperature=1)]


def replayed_sizes(start):
    return {int(size) for size in re.findall(r"Decode graph replay: .*key_size=(\d+)", start.log)}


@pytest.fixture(scope="module")
def model(make_model):
    return make_model()


@pytest.fixture(scope="module")
def serve(make_server, model):
    def make(entry, *arguments, **variables):
        command = [*NEW_STORE, *entry, "--model-path", model, *SETTINGS, *arguments]
        return make_server(command, ask, **(BENCH | variables))

    return make


@pytest.fixture(scope="module")
def server(serve):
    one_rank = serve(SERVE)
    one_rank.captured = one_rank.capture()
    return one_rank


@pytest.fixture(scope="module")
def normal(server):
    start = server.normal(*SEED)
    assert start.lines() == []
    assert len({token for choices in start.answers for tokens, _ in choices for token in tokens}) > 20
    return start


def test_a_new_pod_restores_without_compiling(server, normal, model, tmp_path):
    """Its home is empty, its model is in another folder, and its port is another."""
    (tmp_path / "home").mkdir()
    moved = shutil.copytree(model, tmp_path / "moved")
    ptxas = tmp_path / "ptxas"
    ptxas.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] || echo PTXAS >>{tmp_path}/log\nexec {PREFIX}/bin/ptxas "$@"\n'
    )
    ptxas.chmod(0o755)

    def ask_once_ready(client):
        assert not (tmp_path / "log").exists()
        return ask(client)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "ask", ask_once_ready)
        start = server.restore(
            *SEED,
            *("--model-path", moved),
            HOME=tmp_path / "home",
            NVCC_APPEND_FLAGS="--fail-if-it-compiles",
            TRITON_PTXAS_BLACKWELL_PATH=ptxas,
        )
    assert start.outcomes() == ALL_RESTORED
    assert replayed_sizes(start) == {2, 5, 6, 8}
    assert start.answers == normal.answers
    assert server.captured.lines("warning") == []
    assert len(start.lines("SGLang's time to first token")) == 1


def test_other_weights_start_normally(server, normal, make_model):
    start = server.restore(*SEED, "--model-path", make_model(seed=1))
    assert "restored" not in start.outcomes().values()
    assert len(start.lines("weights")) == 1
    assert start.answers != normal.answers


def test_an_untested_feature_starts_normally(server, normal):
    start = server.restore(*SEED, "--enable-custom-logit-processor")
    assert (
        len(start.lines("SGLang starts normally: --enable-custom-logit-processor has not been tested")) == 1
    )
    assert not any(start.stages)
    assert start.answers == normal.answers


# The custom all-reduce then pushes batches of up to 4, and pulls larger ones through its table of pointers.
CUSTOM = {"MEDUSA_EMULATOR_NVLINK": 1, "SGLANG_FORCE_CUSTOM_ALL_REDUCE_V2_PUSH_SIZE_KB": 1}


MISS_ON_ONE_RANK = """
from medusa_cuda import api

def stage_begin(name, begin=api.stage_begin):
    import torch
    if name == "decode/5" and torch.distributed.get_rank() == 1:
        api.fail_condition("the test says so")
    return begin(name)

api.stage_begin = stage_begin
"""
UNREADABLE_ON_ONE_RANK = """
from medusa_cuda.engines import identity

def weights(files, digest=identity.weights):
    import torch
    if torch.distributed.get_rank() == 1:
        raise OSError("the test says so")
    return digest(files)

identity.weights = weights
"""


def sitecustomize(folder, source):
    (folder / "sitecustomize.py").write_text(source)
    return folder


@pytest.fixture(scope="module", params=["custom", "nccl"])
def two_ranks(request, serve, make_model):
    is_custom = request.param == "custom"
    arguments, variables = [], CUSTOM
    if not is_custom:  # with another model and type as well, to save starts
        qwen = make_model(architectures=["Qwen3ForCausalLM"], model_type="qwen3", head_dim=64)
        tensors = load_file(qwen / "model.safetensors")
        for layer, name in itertools.product(range(2), "qk"):
            tensors[f"model.layers.{layer}.self_attn.{name}_norm.weight"] = tensors["model.norm.weight"][:64]
        save_file(tensors, qwen / "model.safetensors", {"format": "pt"})
        arguments, variables = (
            ["--disable-custom-all-reduce", "--model-path", qwen, "--dtype", "bfloat16"],
            {},
        )
    server = serve(LAUNCH_SERVER, "--tp-size", "2", *arguments, MEDUSA_EMULATOR_DEVICES=2, **variables)
    server.captured = server.capture()
    normal = server.normal(*SEED)
    assert ("custom_all_reduce_v2: slot = 1024 B" in normal.log) == is_custom
    return server, normal


def test_two_ranks_restore(two_ranks):
    server, normal = two_ranks
    start = server.restore(*SEED)
    assert [start.outcomes(rank) for rank in (0, 1)] == [ALL_RESTORED] * 2
    assert re.search(r'"setting communicators": .*PyNcclCommunicator', server.inspect())
    assert replayed_sizes(start) == {2, 5, 6, 8}
    assert start.answers == normal.answers
    assert server.captured.lines("warning") == []


def test_two_ranks_capture_the_rest_after_a_miss_on_one(two_ranks, tmp_path):
    server, normal = two_ranks
    start = server.restore(*SEED, PYTHONPATH=sitecustomize(tmp_path, MISS_ON_ONE_RANK))
    for stages in start.stages:
        assert [stages[f"decode/{size}"]["outcome"] for size in (6, 5, 2)] == ["restored", "miss", "miss"]
    assert len(start.stages) == 2
    assert start.answers == normal.answers


def test_two_ranks_start_normally_together(two_ranks, tmp_path):
    """This is decided once the model has loaded, and only one rank finds the cause."""
    server, normal = two_ranks
    start = server.restore(*SEED, PYTHONPATH=sitecustomize(tmp_path, UNREADABLE_ON_ONE_RANK))
    assert start.lines("SGLang starts normally") == [
        "SGLang starts normally: the weights cannot be identified: the test says so."
    ]
    assert not any(start.stages)
    assert start.answers == normal.answers
