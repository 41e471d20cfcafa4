"""`models.py FOLDER` writes a decoder with random weights for llama.cpp, and another for CTranslate2."""

import sys
from pathlib import Path

import ctranslate2.specs
import gguf
import numpy as np
from numpy.typing import NDArray

LAYERS, WIDTH, HEADS, INNER = 16, 1024, 16, 2816
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]

_random = np.random.default_rng(0)


def matrix(rows: int, columns: int) -> NDArray[np.float32]:
    return (_random.random((rows, columns), dtype=np.float32) - np.float32(0.5)) / np.float32(16)


def write_gguf(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types(
        [gguf.TokenType.UNKNOWN, *2 * [gguf.TokenType.CONTROL], *256 * [gguf.TokenType.BYTE]]
    )
    shapes = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    shapes |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
    writer.add_tensor("token_embd.weight", matrix(len(TOKENS), WIDTH))
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
        for name, shape in shapes.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", matrix(*shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_ctranslate2(folder: Path) -> None:
    spec = ctranslate2.specs.TransformerDecoderModelSpec.from_config(
        LAYERS, HEADS, ffn_glu=True, rms_norm=True, rotary_dim=0
    )
    spec.register_vocabulary(TOKENS)
    decoder = spec.decoder
    decoder.embeddings.weight = matrix(len(TOKENS), WIDTH)
    decoder.projection.weight = matrix(len(TOKENS), WIDTH)
    decoder.layer_norm.gamma = np.ones(WIDTH, np.float32)
    for layer in decoder.layer:
        layer.self_attention.layer_norm.gamma = np.ones(WIDTH, np.float32)
        layer.self_attention.linear[0].weight = matrix(3 * WIDTH, WIDTH)
        layer.self_attention.linear[1].weight = matrix(WIDTH, WIDTH)
        layer.ffn.layer_norm.gamma = np.ones(WIDTH, np.float32)
        layer.ffn.linear_0.weight = matrix(INNER, WIDTH)
        layer.ffn.linear_0_noact.weight = matrix(INNER, WIDTH)
        layer.ffn.linear_1.weight = matrix(WIDTH, INNER)
    spec.validate()
    spec.optimize()
    folder.mkdir(exist_ok=True)
    spec.save(str(folder))


if __name__ == "__main__":
    models = Path(sys.argv[1])
    models.mkdir(exist_ok=True)
    write_gguf(models / "model.gguf")
    write_ctranslate2(models / "ctranslate2")
