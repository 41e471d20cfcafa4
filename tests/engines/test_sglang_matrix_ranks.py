"""SGLang's rows of the matrix for several GPUs. No all-reduce is turned off in any of them."""

import flashinfer_bench
import matrix
import models
import pytest
import two_hosts
from matrix import Row
from test_sglang import CUSTOM, NEW_STORE
from test_sglang_matrix import ROWS as ON_ONE_GPU
from test_sglang_matrix import ask_acceptance, empty_home, serve, with_eagle3

pytestmark = matrix.only_on_request
TWO_HOSTS = "two-hosts"
EXPERTS = ON_ONE_GPU["experts"]  # the bench's unquantized experts cannot be split among ranks


def on_gpus(count, has_nvlink=True):
    return {"MEDUSA_EMULATOR_DEVICES": count} | (
        CUSTOM | {"MEDUSA_EMULATOR_QUIRKS": "multicast"} if has_nvlink else {}
    )


def llama(folder, dtype="float16", heads=4):
    shape = {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": 64}
    return models.generate(folder, "llama", dtype, **shape)


def experts_with_eagle3(folder):
    shape = models.EXPERTS | {"moe_intermediate_size": 128, "num_hidden_layers": 4}
    shape |= {"head_dim": 128}  # each rank's one head must fill a block of FP8 weights
    return with_eagle3(models.with_fp8(models.generate(folder, "qwen3_moe", "bfloat16", **shape)))


def with_nvlink(count):
    return Row(
        f"{count} GPUs with NVLink and multicast",
        # Only with bfloat16 are the logits gathered by multicast.
        lambda folder: llama(folder, "bfloat16", heads=max(4, count)),
        ("--tp-size", count),
        on_gpus(count),
        shows=("custom_all_reduce_v2",),
    )


def ask_each_rank(client):
    """The other rank has no request, and takes part with an empty batch."""
    sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    outputs = [
        client.post(
            "/generate",
            input_ids=[90 + rank, 91],
            sampling_params=sampling,
            return_logprob=True,
            routed_dp_rank=rank,
        )
        for rank in range(2)
    ]
    return [one["meta_info"]["output_token_logprobs"] for one in outputs]


ROWS = {
    "nvlink-2": with_nvlink(2),
    "nvlink-4": with_nvlink(4),
    "nvlink-8": with_nvlink(8),
    "fusion": Row(
        "FlashInfer's all-reduce, fused with the norm as on Blackwell; PyTorch's symmetric memory",
        lambda folder: llama(folder, "bfloat16"),
        (
            *("--tp-size", 2, "--flashinfer-allreduce-fusion-backend", "auto", "--enable-torch-symm-mem"),
            *("--attention-backend", "triton"),
        ),
        on_gpus(2) | flashinfer_bench.ALL_REDUCE | {"LIKE_BLACKWELL": 1},
        shows=("workspace initialized: backend=mnnvl",),
    ),
    "nccl-symmetric": Row(
        "NCCL's symmetric memory",
        llama,
        ("--tp-size", 2, "--enable-symm-mem"),
        on_gpus(2) | matrix.BUILDS_EXTENSIONS | {"SGLANG_SYMM_MEM_PREALLOC_GB_SIZE": 0},
        shows=("ninja: no work to do",),  # only the build of its allocator prints this
    ),
    "pcie": Row(
        "2 GPUs without NVLink, with `CustomAllreduce`",
        llama,
        ("--tp-size", 2),
        on_gpus(2, has_nvlink=False),
        shows=("cuda graph addresses",),
    ),
    "data-experts": Row(
        "Data-parallel attention, and expert parallelism in FP8",
        EXPERTS.write,
        ("--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2, *EXPERTS.flags),
        on_gpus(2),
        ask_each_rank,
    ),
    "experts-eagle3": Row(
        "Expert parallelism in FP8, with an EAGLE-3 draft",
        experts_with_eagle3,
        (
            *("--tp-size", 2, "--ep-size", 2, *EXPERTS.flags, *ON_ONE_GPU["eagle3"].flags),
            *("--speculative-draft-model-quantization", "unquant", "--dtype", "bfloat16"),
        ),
        on_gpus(2),
        ask_acceptance,
    ),
    "replicas": Row(
        "Data parallelism with a dense model", llama, ("--dp-size", 2), on_gpus(2), ask_each_rank
    ),
    TWO_HOSTS: Row(
        "A pipeline of two stages, on two hosts with SGLang's own launcher",
        llama,
        ("--pp-size", 2, "--nnodes", 2, "--node-rank", "0|1", "--dist-init-addr", "{first}:5000"),
        on_gpus(2),
    ),
}


def server_for(name, folder):
    server = serve(folder, ROWS[name])
    if name != TWO_HOSTS:
        return server
    return two_hosts.Server(folder, server.command[len(NEW_STORE) :], server.ask, **server.variables)


@pytest.mark.parametrize("name", ROWS)
def test_a_row_restores_and_answers_as_a_normal_start(name, tmp_path):
    matrix.check("sglang", name, ROWS[name], server_for(name, tmp_path), empty_home)
