"""vLLM's rows of the matrix for several GPUs. No all-reduce is turned off in any of them."""

import json
from pathlib import Path

import conftest
import flashinfer_bench
import matrix
import models
import pytest
import two_hosts
from matrix import Row
from models import generate
from test_vllm import BENCH, PREFIX, SIZES, SMALL, ask, empty_home
from test_vllm_matrix import ask_for_drafts, speculating

pytestmark = matrix.only_on_request
ON_TWO_HOSTS = {
    "two-hosts": (),
    "ray": (Path(__file__).with_name("ray-node"), "head|worker", "{first}"),
}


def on_gpus(count):
    return {"MEDUSA_EMULATOR_DEVICES": count, "MEDUSA_EMULATOR_NVLINK": 1}


def with_eagle(folder):
    models.eagle3(folder.with_name("draft"), target_layers=[0, 1, 2])
    return generate(folder, "llama", num_hidden_layers=3)


def ask_each_replica(client):
    answers = []
    for replica in range(2):
        client.headers["X-data-parallel-rank"] = str(replica)
        answers.append(client.complete([90 + replica, 91, 92]))
    return answers


def with_all_all_reduces(count):
    sizes = {"prefill_cudagraph_capture_token_sizes": [2, 4, 8], "pass_config": {"fuse_allreduce_rms": True}}
    return Row(
        f"{count} GPUs with NVLink and multicast: FlashInfer's all-reduce, also fused with the norm; "
        "vLLM's own; PyTorch's symmetric memory; NCCL",
        lambda folder: generate(
            folder, "qwen3", "bfloat16", head_dim=64, num_attention_heads=4, num_key_value_heads=4
        ),
        ("--tensor-parallel-size", count, "--compilation-config", json.dumps(SIZES | sizes)),
        on_gpus(count) | flashinfer_bench.ALL_REDUCE | {"LIKE_HOPPER": 1},
        lambda client: [client.complete(list(range(100, 100 + length))) for length in (4, 20)],
        ("['FLASHINFER', 'CUSTOM', 'SYMM_MEM', 'PYNCCL']", "workspace with backend=mnnvl"),
    )


ROWS = {
    "nvlink-2": with_all_all_reduces(2),
    "nvlink-4": with_all_all_reduces(4),
    "two-hosts": Row(
        "Two hosts with vLLM's own launcher, and tensor parallelism between them",
        lambda folder: generate(folder, "qwen3", head_dim=64),
        (
            "--tensor-parallel-size",
            2,
            "--nnodes",
            2,
            "--node-rank",
            "0|1",
            "--master-addr",
            "{first}",
            "|--headless",
        ),
        on_gpus(2),
    ),
    "ray": Row(
        "Two hosts with Ray, and a pipeline between them",
        lambda folder: generate(folder, "qwen3", head_dim=64),
        ("--pipeline-parallel-size", 2, "--distributed-executor-backend", "ray"),
        on_gpus(2) | two_hosts.RAY,
    ),
    "nccl-symmetric": Row(
        "NCCL's symmetric memory, which `VLLM_USE_NCCL_SYMM_MEM` turns on",
        lambda folder: generate(folder, "qwen3", head_dim=64),
        ("--tensor-parallel-size", 2),
        on_gpus(2) | matrix.BUILDS_EXTENSIONS | {"LIKE_HOPPER": 1, "VLLM_USE_NCCL_SYMM_MEM": 1},
        shows=("['NCCL_SYMM_MEM', ",),
    ),
    "data-experts": Row(
        "Data and expert parallelism",
        lambda folder: generate(folder, "qwen3_moe", **models.EXPERTS),
        ("--data-parallel-size", 2, "--enable-expert-parallel"),
        on_gpus(2),
        ask_each_replica,
    ),
    "replicas": Row(
        "Data parallelism with a dense model",
        lambda folder: generate(folder, "qwen3", head_dim=64),
        ("--data-parallel-size", 2),
        on_gpus(2),
        ask_each_replica,
    ),
    "pipeline": Row(
        "A pipeline of two stages, of which only the last has the EAGLE-3 draft",
        with_eagle,
        ("--pipeline-parallel-size", 2, *speculating(method="eagle3", model="draft")),
        on_gpus(2),
        ask_for_drafts,
    ),
}


def server_for(name, folder):
    row = ROWS[name]

    def ask_all(client):
        client.headers["X-data-parallel-rank"] = "0"  # otherwise the replicas' loads would choose
        # The last is for two requests at once. Timing decides their steps' sizes, and those the all-reduce.
        return ask(client)[:-1] + (row.ask(client) if row.ask else [])

    command = [*ON_TWO_HOSTS.get(name, ()), PREFIX / "bin/vllm", "serve", "model", *SMALL, *row.flags]
    kind = two_hosts.Server if name in ON_TWO_HOSTS else conftest.Server
    return kind(folder, command, ask_all, **BENCH | row.variables)


@pytest.mark.parametrize("name", ROWS)
def test_a_row_restores_and_answers_as_a_normal_start(name, tmp_path):
    server = server_for(name, tmp_path)
    ROWS[name].write(server.folder / "model")
    matrix.check("vllm", name, ROWS[name], server, empty_home)
