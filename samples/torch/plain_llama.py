"""A Llama in plain PyTorch, whose weights have the order and the meaning of transformers'."""

from typing import Any

import torch
from torch.nn import functional

NORM_EPSILON = 1e-6
ROTARY_BASE = 10000.0


def _weight(shape: Any, *size: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(size, dtype=getattr(torch, shape.dtype), device="cuda"), False)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


class Linear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Any, inputs: int, outputs: int, has_bias: bool = False) -> None:
        super().__init__()
        self.weight = _weight(shape, outputs, inputs)
        self.bias = _weight(shape, outputs) if has_bias else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weight, self.bias)


class Norm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.weight = _weight(shape, shape.hidden_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, NORM_EPSILON)


class Layer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Any) -> None:
        super().__init__()
        width, inner, has_bias = shape.hidden_size, shape.intermediate_size, shape.model_type == "qwen2"
        self.head_size = width // shape.num_attention_heads
        self.group = shape.num_attention_heads // shape.num_key_value_heads
        self.query = Linear(shape, width, width, has_bias)
        self.key = Linear(shape, width, width // self.group, has_bias)
        self.value = Linear(shape, width, width // self.group, has_bias)
        self.output = Linear(shape, width, width)
        self.gate = Linear(shape, width, inner)
        self.up = Linear(shape, width, inner)
        self.down = Linear(shape, inner, width)
        self.attention_norm = Norm(shape)
        self.mlp_norm = Norm(shape)

    def forward(
        self, x: torch.Tensor, states: torch.Tensor, places: torch.Tensor, turn: Any, mask: torch.Tensor
    ) -> torch.Tensor:
        normal = self.attention_norm(x)
        query, key, value = (
            project(normal).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        keys = states[0].index_copy_(2, places, _rotate(key, *turn))
        values = states[1].index_copy_(2, places, value)
        if self.group > 1:
            keys, values = keys.repeat_interleave(self.group, 1), values.repeat_interleave(self.group, 1)
        attended = functional.scaled_dot_product_attention(_rotate(query, *turn), keys, values, mask)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normal = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal))


class Llama(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.embedding = _weight(shape, shape.vocab_size, shape.hidden_size)
        self.layers = torch.nn.ModuleList(Layer(shape) for _ in range(shape.num_hidden_layers))
        self.norm = Norm(shape)
        self.head = Linear(shape, shape.hidden_size, shape.vocab_size)
        head_size = self.layers[0].head_size
        self.frequencies = (ROTARY_BASE ** -(torch.arange(0, head_size, 2) / head_size)).cuda()

    def forward(self, tokens: torch.Tensor, states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Appends the tokens to the cache, and returns the logits that follow the last."""
        x = functional.embedding(tokens, self.embedding)
        places = torch.arange(tokens.shape[1], device=x.device) + positions[0]
        positions += tokens.shape[1]
        angles = places[:, None] * self.frequencies
        turn = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        mask = torch.arange(states.shape[-2], device=x.device) <= places[:, None]
        for layer, its_states in zip(self.layers, states, strict=True):
            x = layer(x, its_states, places, turn, mask)
        return self.head(self.norm(x[:, -1:]))
