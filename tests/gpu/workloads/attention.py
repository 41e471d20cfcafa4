"""PyTorch's fused attention, with every backend turned off but the one under test."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.backends import cuda as backends
from workload import Sizes, Workload, exact, parameter, random


class Call(NamedTuple):
    query: torch.Tensor  # each of the three is indexed by request, head, token and channel
    keys: torch.Tensor
    values: torch.Tensor
    is_causal: bool


def _attend_exactly(call: Call) -> torch.Tensor:
    requests, _, tokens, size = call.query.shape
    grouped = call.query.reshape(requests, call.keys.shape[1], -1, tokens, size)
    scores = torch.einsum("rhgtc,rhkc->rhgtk", grouped, call.keys) * size**-0.5
    if call.is_causal:
        scores = scores.masked_fill(torch.ones(tokens, tokens, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("rhgtk,rhkc->rhgtc", scores.softmax(-1), call.values).flatten(1, 2)


class FlashAttention(Workload):
    """Each row is a request that decodes against a cache, and the rows together are a prompt to prefill."""

    least_rows = 2  # cuDNN refuses a prompt of one token
    uses_cudnn = False

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        backends.enable_cudnn_sdp(self.uses_cudnn)
        backends.enable_flash_sdp(not self.uses_cudnn)
        backends.enable_mem_efficient_sdp(False)
        backends.enable_math_sdp(False)
        self.head_size = min(sizes.width // 2, 128)
        self.key_heads = max(sizes.width // self.head_size // 8, 1)
        shape = (sizes.rows[0], self.key_heads, sizes.context, self.head_size)
        self.keys, self.values = parameter(random(*shape, seed=1)), parameter(random(*shape, seed=2))

    def calls(self, x: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> tuple[Call, Call]:
        rows = len(x)
        decode = x.view(rows, 1, -1, self.head_size).transpose(1, 2)
        prefill = x.view(1, rows, -1, self.head_size).transpose(1, 2)
        return (
            Call(decode, keys[:rows], values[:rows], is_causal=False),
            Call(prefill, keys[:1, :, :rows], values[:1, :, :rows], is_causal=True),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        decoded, prefilled = (
            F.scaled_dot_product_attention(query, keys, values, is_causal=is_causal, enable_gqa=True)
            for query, keys, values, is_causal in self.calls(x, self.keys, self.values)
        )
        # Decoding averages over more tokens and gives smaller numbers, so it is scaled to count in the error.
        return 4 * decoded.transpose(1, 2).reshape(x.shape) + prefilled.transpose(1, 2).reshape(x.shape)

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        calls = self.calls(x, exact(self.keys[: len(x)]), exact(self.values[: len(x)]))
        decoded, prefilled = (_attend_exactly(call).transpose(1, 2).reshape(x.shape) for call in calls)
        return 4 * decoded + prefilled


class CudnnAttention(FlashAttention):
    uses_cudnn = True

    def rehearse(self, x: torch.Tensor) -> str:
        for query, keys, values, is_causal in self.calls(x, self.keys, self.values):
            options = backends.SDPAParams(query, keys, values, None, 0.0, is_causal, True)
            assert backends.can_use_cudnn_attention(options, debug=True), "PyTorch would not use cuDNN"
        return "PyTorch would give every call to cuDNN on an H100"
