"""A transformer's feed-forward block under torch.compile."""

import torch
import torch.nn.functional as F
from workload import SMALL, Sizes, Workload, exact, parameter, random


def block(x: torch.Tensor, gate_and_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    normed = (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
    gate, up = F.linear(normed, gate_and_up).chunk(2, dim=-1)
    return x + F.linear(F.silu(gate) * up, down)


class Compiled(Workload):
    """As in vLLM, it is compiled once for all batch sizes, and Inductor makes no graphs of its own."""

    least_rows = 2  # a single row would be compiled again

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.width
        self.gate_and_up = parameter(random(2 * width, width, seed=1, scale=width**-0.5))
        self.down = parameter(random(width, width, seed=2, scale=width**-0.5))
        # Tuning times each kernel hundreds of times, which would take the emulator minutes.
        self.block = torch.compile(
            block, fullgraph=True, options={"triton.autotune_pointwise": sizes != SMALL}
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.detach()  # a tensor of its own for the mark, which is an attribute
        torch._dynamo.mark_dynamic(x, 0)
        return self.block(x, self.gate_and_up, self.down)

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        return block(x, exact(self.gate_and_up), exact(self.down))
