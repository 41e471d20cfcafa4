"""Matrix products through cuBLAS and cuBLASLt."""

import torch
import torch.nn.functional as F
from workload import Sizes, Workload, exact, parameter, random

FP8 = torch.float8_e4m3fn


class Bf16Products(Workload):
    """PyTorch gives a product with a bias to cuBLASLt, and one without to cuBLAS."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, inner = sizes.width, 2 * sizes.width
        self.up = parameter(random(inner, width, seed=1, scale=width**-0.5))
        self.bias = parameter(random(inner, seed=2))
        self.down = parameter(random(width, inner, seed=3, scale=inner**-0.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(F.silu(F.linear(x, self.up, self.bias)), self.down)

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        return F.silu(x @ exact(self.up).T + exact(self.bias)) @ exact(self.down).T


class Fp8Products(Workload):
    """One scale for each matrix. The input's is computed in the graph, as in dynamic quantization."""

    capability = (8, 9)
    tolerance = 0.08

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        weight, scale = self.quantize(random(sizes.width, sizes.width, seed=1, scale=sizes.width**-0.5))
        self.weight, self.scale = parameter(weight), parameter(scale)
        self.bias = parameter(random(sizes.width, seed=2))

    def largest(self, magnitudes: torch.Tensor) -> torch.Tensor:
        return magnitudes.amax()

    def quantize(self, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        limit = torch.finfo(FP8).max
        scale = self.largest(matrix.abs()).float().clamp(min=1e-6) / limit
        return (matrix.float() / scale).clamp(-limit, limit).to(FP8), scale

    def multiply(self, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(
            x, self.weight.t(), scale, self.scale.t(), self.bias, out_dtype=torch.bfloat16
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.multiply(*self.quantize(x))

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        return x @ (exact(self.weight) * exact(self.scale)).T + exact(self.bias)

    def rehearse(self, x: torch.Tensor) -> str:
        try:
            self.multiply(*(operand.cuda() for operand in self.quantize(x.cpu())))
        except RuntimeError as error:
            if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                raise
        return "PyTorch accepts the operands for an H100, and calls cuBLASLt"


class Fp8RowScales(Fp8Products):
    """One scale for each token, and one for each of the weight's channels."""

    def largest(self, magnitudes: torch.Tensor) -> torch.Tensor:
        return magnitudes.amax(dim=1, keepdim=True)
