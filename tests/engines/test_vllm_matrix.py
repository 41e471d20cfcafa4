"""Models and features that the plugin has no code for. Each is admitted by the answers of its own capture.

A row captures from empty caches and restores with an empty HOME.
"""

import json
import os
from typing import NamedTuple

import pytest
from conftest import write_model
from test_vllm import GRAPHS, empty_home, serve  # noqa: F401

pytestmark = pytest.mark.skipif("MEDUSA_TEST_MATRIX" not in os.environ, reason="scripts/test engines matrix")
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "initializer_range": 0.13,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 64}


class Row(NamedTuple):
    model_type: str
    config: dict = {}  # noqa: RUF012
    flags: tuple = ()
    change: object = None  # takes the model's folder


def quantize_with_awq(folder):
    """Replaces each projection by random 4-bit numbers in AWQ's layout."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors, group = load_file(folder / "model.safetensors"), 64
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        (outputs, inputs), layer = tensors.pop(name).shape, name.removesuffix("weight")
        for part, rows in (("qweight", inputs), ("qzeros", inputs // group)):
            tensors[layer + part] = torch.randint(-(2**31), 2**31, (rows, outputs // 8), dtype=torch.int32)
        tensors[layer + "scales"] = torch.full((inputs // group, outputs), 0.02, dtype=torch.float16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    awq = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": awq}))


ROWS = {
    "experts": Row("qwen3_moe", EXPERTS),
    "awq": Row("mistral", flags=("--linear-backend", "triton"), change=quantize_with_awq),
    "streaming-loader": Row("phi3", flags=("--load-format", "runai_streamer")),
}


def write_row(folder, row):
    import torch
    import transformers

    write_model(folder)  # for its tokenizer
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(row.model_type, **SHAPE | row.config)
    transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)
    if row.change:
        row.change(folder)
    return folder


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_row_restores_and_answers_as_a_normal_start(serve, row, tmp_path):  # noqa: F811
    server = serve(write_row(tmp_path / "model", row), *row.flags, **empty_home(tmp_path / "home"))
    assert server.capture().lines("warning") == []
    start = server.restore(**empty_home(tmp_path / "pod"))
    restored = [stage["graphs"] for stage in start.stages[0].values() if stage["outcome"] == "restored"]
    assert sum(restored) >= 0.9 * sum(GRAPHS.values()), start.outcomes()
    assert len({str(answer) for answer in start.answers}) == len(start.answers)
    assert start.answers == server.normal().answers
