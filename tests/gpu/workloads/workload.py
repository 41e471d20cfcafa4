"""What the workloads have in common."""

from typing import NamedTuple

import torch


class Sizes(NamedTuple):
    width: int
    rows: tuple[int, ...]  # there is a graph for each, the largest first as in engines
    context: int  # tokens in attention's cache


FULL = Sizes(width=4096, rows=(128, 64, 8, 1), context=512)
SMALL = Sizes(width=128, rows=(16, 8, 1), context=32)


def random(*shape: int, seed: int, scale: float = 1) -> torch.Tensor:
    """It is made on the host, so that a rehearsal needs none of PyTorch's kernels."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).bfloat16()


def parameter(values: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(values.cuda(), requires_grad=False)


def exact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().float()


class Workload(torch.nn.Module):
    """`forward` takes a bf16 matrix on the GPU, with a row for each request, and returns another."""

    capability = (8, 0)  # the oldest GPU that runs it
    least_rows = 1
    tolerance = 0.02  # for the norm of its error, as a share of the reference's norm

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        """Computes the same in fp32 on the host."""
        raise NotImplementedError

    def check_code(self, x: torch.Tensor) -> None:
        """Raises if the kernels for this input lack the feature that the workload is there for."""

    def rehearse(self, x: torch.Tensor) -> str:
        """For a workload that the emulator cannot run. Goes as far as it can, and says what that showed."""
        raise NotImplementedError
