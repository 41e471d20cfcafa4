"""Triton kernels with the launch features that came with the H100."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor
from workload import Sizes, Workload, exact, parameter, random

Launch = Callable[..., None]


# Triton gives a meaning to the annotations of a kernel's parameters, so only constants have them.
@triton.jit
def gate(out, x, weight, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    offsets = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + offsets).to(tl.float32)
    tl.store(out + offsets, row * tl.sigmoid(row) * tl.load(weight + columns).to(tl.float32))


@triton.jit
def mirror(out, x, weight, WIDTH: tl.constexpr):
    """Each block reads a row that another block of the previous kernel wrote."""
    columns = tl.arange(0, WIDTH)
    added = tl.load(weight + columns).to(tl.float32)
    gdc_wait()
    row = tl.load(x + (tl.num_programs(0) - 1 - tl.program_id(0)) * WIDTH + columns).to(tl.float32)
    gdc_launch_dependents()
    tl.store(out + tl.program_id(0) * WIDTH + columns, row + added)


@triton.jit(do_not_specialize=["rows"])
def product(
    out, x_map, weight_map, rows, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, WIDTH, K):
        total = tl.dot(x_map.load([row, k]), weight_map.load([column, k]).T, total)
    out_map = tl.make_tensor_descriptor(out, [rows, WIDTH], [WIDTH, 1], [M, N])
    out_map.store([row, column], total.to(tl.bfloat16))


def _launch(kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    kernel[grid](*arguments, **options)


class TritonWorkload(Workload):
    capability = (9, 0)
    instructions: tuple[str, ...]  # that the PTX of each of its kernels must have

    def compute(self, x: torch.Tensor, launch: Launch) -> torch.Tensor:
        raise NotImplementedError

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.compute(x, _launch)

    def check_code(self, x: torch.Tensor) -> None:
        def load(
            kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: object, **options: object
        ) -> None:
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
            missing = [one for one in self.instructions if one not in compiled.asm["ptx"]]
            assert not missing, f"the PTX of {compiled.name} has no {' or '.join(missing)}"
            compiled[grid]  # this builds its launcher, and loads its machine code

        self.compute(x, load)

    def rehearse(self, x: torch.Tensor) -> str:
        self.check_code(x)
        return f"its kernels compile for sm_90 and load, with {', '.join(self.instructions)}"


class TritonClusters(TritonWorkload):
    """Its graphs have one topology, and differ in the size of their clusters."""

    instructions = ("%cluster_ctarank",)

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.weight = parameter(random(sizes.width, seed=1))

    def compute(self, x: torch.Tensor, launch: Launch) -> torch.Tensor:
        rows, width = x.shape
        out = torch.empty_like(x)
        blocks = 2 if rows > 8 else 4 if rows > 1 else 8
        launch(gate, (rows,), out, x, self.weight, width, num_ctas=blocks, num_warps=1)
        return out

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        return x * x.sigmoid() * exact(self.weight)


class ProgrammaticEdges(TritonWorkload):
    """Each graph mixes programmatic edges with ordinary ones."""

    instructions = ("griddepcontrol.wait", "griddepcontrol.launch_dependents")
    overlaps = (False, True, True, False, True)  # whether each kernel may begin before the previous one ends

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.weight = parameter(random(sizes.width, seed=1, scale=0.3))

    def compute(self, x: torch.Tensor, launch: Launch) -> torch.Tensor:
        rows, width = x.shape
        for may_overlap in self.overlaps:
            out = torch.empty_like(x)
            launch(mirror, (rows,), out, x, self.weight, width, launch_pdl=may_overlap)
            x = out
        return x

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        for _ in self.overlaps:
            x = x.flip(0) + exact(self.weight)
        return x


class TritonTensorMaps(TritonWorkload):
    """A product whose inputs' maps are made on the host, and whose output's map is made by the kernel.

    It needs over 48 KB of shared memory. Smaller batches use another tile, which a stage has to load.
    """

    instructions = ("cp.async.bulk.tensor", "tensormap.replace", "wgmma.mma_async")

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.weight = parameter(random(sizes.width, sizes.width, seed=1, scale=sizes.width**-0.5))
        triton.set_allocator(
            lambda size, _alignment, _stream: torch.empty(size, dtype=torch.int8, device="cuda")
        )

    def compute(self, x: torch.Tensor, launch: Launch) -> torch.Tensor:
        rows, width = x.shape
        m, n, k = 128 if rows > 64 else 64, 128, 64
        maps = TensorDescriptor.from_tensor(x, [m, k]), TensorDescriptor.from_tensor(self.weight, [n, k])
        out = torch.empty_like(x)
        launch(product, (triton.cdiv(rows, m), width // n), out, *maps, rows, width, m, n, k, num_stages=3)
        return out

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        return x @ exact(self.weight).T
