"""vLLM's rows of the matrix. Each is admitted by the answers of its own capture."""

import importlib.metadata
import json
import sys
from pathlib import Path

import flashinfer_bench
import matrix
import models
import pytest
import vision_model
from matrix import Row
from models import generate
from test_vllm import BENCH, PREFIX, SMALL, ask, empty_home

pytestmark = matrix.only_on_request
OFFLINE = "offline"


def speculating(**settings):
    return "--speculative-config", json.dumps(settings | {"num_speculative_tokens": 2})


def with_fp8_and_eagle(folder):
    models.eagle3(folder.with_name("draft"), target_layers=[0, 1, 2])
    return models.with_fp8(generate(folder, "llama", num_hidden_layers=3))


def with_fp8_experts(folder):
    generate(folder, "qwen3_moe", "bfloat16", **models.EXPERTS | {"moe_intermediate_size": 128})
    return models.with_fp8(
        folder, modules_to_not_convert=[f"model.layers.{one}.mlp.gate" for one in range(2)]
    )


def with_awq_and_adapters(folder):
    models.adapter(folder.with_name("first"), seed=1)
    models.adapter(folder.with_name("later"), seed=2)
    return models.with_awq(generate(folder, "qwen3", head_dim=64))


def ask_adapters(client):
    client.send("/v1/load_lora_adapter", lora_name="later", lora_path="later")
    prompts = ([5, 6, 7, 8, 9], [30, 31], list(range(40, 52)))
    return [client.complete(prompt, model=name) for name in ("first", "later") for prompt in prompts]


def ask_for_drafts(client):
    """A prompt that repeats itself gives n-grams to propose."""
    answer = client.complete([3, 4, 5, 6] * 3 + [3], max_tokens=12)
    counts = [
        line for line in client.get("/metrics").splitlines() if "spec_decode_num_draft_tokens_total{" in line
    ]
    assert float(counts[0].split()[-1]) > 0
    return [answer]


ROWS = {
    "breakable": Row(
        "Breakable graphs, chosen by `VLLM_USE_BREAKABLE_CUDAGRAPH=1`; experts",
        lambda folder: generate(folder, "qwen3_moe", **models.EXPERTS),
        variables={"VLLM_USE_BREAKABLE_CUDAGRAPH": 1},
        shows=("Breakable CUDA graph enabled",),
    ),
    "experts": Row(
        "A mixture of experts, in FP8",
        with_fp8_experts,
        ("--linear-backend", "triton", "--moe-backend", "triton"),
    ),
    "vision-hybrid": Row(
        "Breakable graphs by default; images; linear attention; experts; speculation with MTP",
        vision_model.write,
        speculating(method="mtp"),
        ask=lambda client: [*vision_model.ask(client), *ask_for_drafts(client)],
        shows=("Breakable CUDA graph enabled",),
    ),
    "gptq-ngram": Row(
        "GPTQ; speculation with n-grams",
        lambda folder: models.with_gptq(generate(folder, "qwen3", head_dim=64)),
        speculating(method="ngram", prompt_lookup_max=2, prompt_lookup_min=1),
        ask=ask_for_drafts,
    ),
    "fp8-eagle": Row(
        "FP8 weights; an FP8 cache; speculation with an EAGLE-3 draft",
        with_fp8_and_eagle,
        (
            "--linear-backend",
            "triton",
            "--kv-cache-dtype",
            "fp8",
            *speculating(method="eagle3", model="draft"),
        ),
        ask=ask_for_drafts,
    ),
    "awq-lora": Row(
        "AWQ; LoRA, with one adapter that is loaded after the restore",
        with_awq_and_adapters,
        ("--enable-lora", "--lora-modules", "first=first"),
        {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1},
        ask_adapters,
    ),
    "latent": Row(
        "Latent attention (MLA); shared and grouped experts; routed experts of 4 bits, as in Kimi-K2.5",
        lambda folder: models.with_int4_experts(
            generate(folder, "deepseek_v3", "bfloat16", **models.LATENT | {"moe_intermediate_size": 128})
        ),
        shows=("MarlinExperts [w=int4",),
    ),
    "mamba": Row(
        "Mamba-2 layers among attention",
        lambda folder: generate(folder, "nemotron_h", "bfloat16", **models.MAMBA),
    ),
    "sinks": Row(
        "Attention sinks; a sliding window; MXFP4 experts with biases, as in gpt-oss",
        lambda folder: models.with_mxfp4_experts(generate(folder, "gpt_oss", "bfloat16", **models.SINKS)),
        shows=("MarlinExperts [w=mxfp4",),
    ),
    "flashinfer": Row(
        "FlashInfer's attention",
        lambda folder: generate(folder, "qwen3", head_dim=64),
        ("--attention-backend", "FLASHINFER"),
        flashinfer_bench.VARIABLES | {"VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE": 32 << 20},
        shows=("| FLASHINFER",),
    ),
    OFFLINE: Row(
        "The offline class `LLM`; a fast loader; vLLM's start-up plan",
        lambda folder: generate(folder, "phi3"),
        ("--load-format", "runai_streamer"),
        {"VLLM_ENABLE_STARTUP_PLAN": 1},
        shows=("LLM() is ready", "Applying persisted startup plan"),
    ),
}


def server_for(name, make_server):
    row = ROWS[name]
    offline = [sys.executable, Path(__file__).with_name("offline_vllm.py"), "--model"]
    command = [*(offline if name == OFFLINE else [PREFIX / "bin/vllm", "serve"]), "model", *SMALL, *row.flags]
    return make_server(
        command, lambda client: ask(client) + (row.ask(client) if row.ask else []), **BENCH | row.variables
    )


@pytest.mark.parametrize("name", ROWS)
def test_a_row_restores_and_answers_as_a_normal_start(name, make_server):
    if (name, importlib.metadata.version("vllm")) == ("vision-hybrid", "0.36.0"):
        pytest.skip("this release's own warm-up indexes out of bounds with this model")
    server = server_for(name, make_server)
    ROWS[name].write(server.folder / "model")
    matrix.check("vllm", name, ROWS[name], server, empty_home)
