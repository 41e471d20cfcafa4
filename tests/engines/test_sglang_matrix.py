"""Models and features that the plugin has no code for. Each is admitted by the answers of its own capture."""

import base64
import io
import sys

import flashinfer_bench
import matrix
import models
import pytest
from conftest import Server, write_model
from matrix import Row
from test_sglang import BENCH, MODELS, NEW_STORE, SEED, SERVE, SETTINGS, ask, ask_greedily

pytestmark = matrix.only_on_request
ADMIN_KEY = "key-of-this-test"  # SGLang loads no adapter without one
FLASHINFER = flashinfer_bench.VARIABLES | {"SGLANG_FLASHINFER_WORKSPACE_SIZE": 32 << 20}
# A server in the manner of a user's own program, around the offline Engine class.
OFFLINE = """
import argparse, http.server, json
import sglang
from sglang.srt.server_args import ServerArgs

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, answer=None):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        sampling = {"temperature": body["temperature"], "max_new_tokens": 6, "ignore_eos": True}
        outputs = engine.generate(input_ids=body["prompt"], sampling_params=sampling, return_logprob=True)
        columns = [zip(*one["meta_info"]["output_token_logprobs"]) for one in outputs]
        tables = [dict(zip(["token_logprobs", "tokens"], one)) for one in columns]
        self.do_GET({"choices": [{"logprobs": one} for one in tables]})

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    arguments = ServerArgs.from_cli_args(parser.parse_args())
    engine = sglang.Engine(server_args=arguments)
    print("offline:", engine.generate(input_ids=[[3, 4]], sampling_params={"max_new_tokens": 2}), flush=True)
    http.server.HTTPServer((arguments.host, arguments.port), Handler).serve_forever()
"""


def offline(folder):
    (folder.parent / "offline.py").write_text(OFFLINE)
    return folder


def with_adapters(folder):
    models.adapter(folder.parent / "early", seed=1)
    models.adapter(folder.parent / "late", seed=2, rank=4)
    return folder


def ask_adapters(client):
    """One adapter is there from the start, and the other is loaded now."""
    client.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
    assert client.post("/load_lora_adapter", lora_name="late", lora_path="late")["success"]
    return [client.complete([[10, 60], [11, 61]], lora_path=name) for name in ("early", "late")]


def with_eagle3(folder):
    models.eagle3(folder.parent / "draft", [0, 1, 2])
    return folder


def ask_acceptance(client):
    """How often the draft was right shows what the draft computed, which the tokens do not."""
    sampling = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
    outputs = client.post("/generate", input_ids=[[7, 8, 9] * 5, [40, 41]], sampling_params=sampling)
    return [[(one["output_ids"], one["meta_info"]["spec_verify_ct"]) for one in outputs]]


PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content if message.content is not string %}"
    f"{{{{ part.text or '{PICTURE}' }}}} {{% endfor %}}{{% endfor %}}t5"
)


def qwen3_5(folder):
    """Writes a model with a vision encoder, one recurrent layer and one of attention."""
    import torch
    import transformers

    write_model(folder)
    names = {
        "vision_start": "vision_start",
        "vision_end": "vision_end",
        "image": "image_pad",
        "video": "video_pad",
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{one}|>" for one in names.values()]})
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{one}|>") for name, one in names.items()}
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [4, 2, 2],
    }
    text = models.SHAPE | {
        "vocab_size": 320,
        "head_dim": 64,
        "full_attention_interval": 2,
        "rope_parameters": rope | {"mrope_interleaved": True},
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    }
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
    vision |= {"num_position_embeddings": 16, "initializer_range": 0.1, "deepstack_visual_indexes": []}
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **ids)
    transformers.Qwen3_5ForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 64**2}}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**sizes),
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return models.edit(folder, text_config=config.text_config.to_dict() | {"full_attention_interval": 2})


def ask_pictures(client):
    from PIL import Image

    answers = []
    for colour in ("red", "blue"):
        file = io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(file, "png")
        output = client.post(
            "/generate",
            text=f"t10 {PICTURE} t11 t12 t13 t14",
            image_data=base64.b64encode(file.getvalue()).decode(),
            sampling_params={"temperature": 0, "max_new_tokens": 4, "ignore_eos": True},
            return_logprob=True,
        )
        answers.append(output["meta_info"]["output_token_logprobs"])
    return answers


def dense_deepseek(folder):
    return models.generate(folder, "deepseek_v3", "bfloat16", **models.LATENT | {"first_k_dense_replace": 2})


ROWS = {
    "hybrid": Row(
        "A hybrid model with a vision encoder",
        qwen3_5,
        ("--mm-attention-backend", "triton_attn"),
        ask=ask_pictures,
    ),
    "breakable": Row("Breakable prefill graphs", lambda folder: models.generate(folder, "llama")),
    "flashinfer": Row(
        "FlashInfer's attention, which is the default where it is installed",
        lambda folder: models.generate(folder, "llama"),
        variables=FLASHINFER,
        shows=("Use flashinfer backend by default",),
    ),
    "experts": Row(
        "A mixture of experts, FP8 weights and an FP8 cache",
        lambda folder: models.with_fp8(
            models.generate(
                folder, "qwen3_moe", "bfloat16", **models.EXPERTS | {"moe_intermediate_size": 128}
            )
        ),
        ("--kv-cache-dtype", "fp8_e4m3", "--fp8-gemm-backend", "triton"),
    ),
    "awq": Row(
        "AWQ, n-gram speculation and a fast loader",
        lambda folder: models.with_awq(models.generate(folder, "qwen3", head_dim=64)),
        (
            *("--quantization", "awq", "--load-format", "runai_streamer"),
            *("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", "4"),
        ),
        ask=ask_acceptance,
    ),
    "gptq": Row(
        "GPTQ, and the offline `Engine` class",
        lambda folder: offline(models.with_gptq(models.generate(folder, "qwen2"))),
        shows=("offline:", "gptq_marlin"),
    ),
    "eagle3": Row(
        "An EAGLE-3 draft",
        lambda folder: with_eagle3(models.generate(folder, "llama", num_hidden_layers=4)),
        (
            *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", "draft"),
            *(
                "--speculative-num-steps",
                "2",
                "--speculative-eagle-topk",
                "1",
                "--speculative-num-draft-tokens",
                "3",
            ),
        ),
        ask=ask_acceptance,
    ),
    "latent": Row("Latent attention (MLA)", dense_deepseek),
    "mla-flashinfer": Row(
        "FlashInfer's latent attention, a cooperative kernel, for prefill and decoding",
        dense_deepseek,
        # The other prefill kernels take minutes to compile, and the row `flashinfer` has their kind.
        ("--attention-backend", "flashinfer", "--flashinfer-mla-disable-ragged"),
        FLASHINFER,
    ),
    "lora": Row(
        "LoRA, also with an adapter that is loaded after the restore",
        lambda folder: with_adapters(models.generate(folder, "llama")),
        ("--enable-lora", "--lora-paths", "early=early"),
        ask=ask_adapters,
    ),
}


def serve(folder, row):
    row.write(folder / "model")
    entry = [sys.executable, "offline.py"] if (folder / "offline.py").exists() else SERVE
    # SGLang imports every model that it has, which takes long. A row needs only those of its own family.
    families = ("llama", "qwen2", "qwen3", "mistral", "deepseek_v2")
    others = ",".join(one for one in MODELS if not one.startswith(families))
    command = [
        *NEW_STORE,
        *entry,
        "--model-path",
        "model",
        *SETTINGS,
        *SEED,
        "--cuda-graph-bs-prefill",
        "8",
        "16",
        *("--admin-api-key", ADMIN_KEY),
        *row.flags,
    ]
    variables = BENCH | {"SGLANG_DISABLED_MODEL_ARCHS": others} | row.variables
    # With speculation, SGLang samples with kernels that need FlashInfer's headers.
    usual = ask_greedily if "--speculative-algorithm" in row.flags else ask
    return Server(
        folder, command, lambda client: usual(client) + (row.ask(client) if row.ask else []), **variables
    )


def empty_home(folder):
    folder.mkdir()
    return {"HOME": folder}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_restores_and_answers_as_a_normal_start(name, tmp_path):
    matrix.check("sglang", name, ROWS[name], serve(tmp_path, ROWS[name]), empty_home)
