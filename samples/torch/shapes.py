"""The models that can be built with random weights. The fields have the names of transformers' configs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    model_type: str  # "qwen2" is a Llama with biases on its queries, keys and values
    dtype: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int


SHAPES = {
    "tiny": Shape("llama", "float32", 256, 32, 64, 2, 2, 1),
    "tiny-qwen": Shape("qwen2", "bfloat16", 256, 32, 64, 2, 2, 2),
    "qwen1.5-4b": Shape("qwen2", "bfloat16", 151936, 2560, 6912, 40, 20, 20),
}
