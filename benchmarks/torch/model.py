"""A model with the modules and weights of a Llama, whose kernels do nothing."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

WIDTH = 16
# The kernel is not one of PyTorch's, since loading those would take most of a restored start's time.
_PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry nothing(.param .u64 output, .param .u64 first, .param .u64 second) { ret; }
"""


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"the driver returned status {status}")


@functools.cache
def load_kernel() -> Callable[..., None]:
    """Returns a function that launches the kernel on the current stream. A context must be current."""
    driver, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    _check(driver.cuModuleLoadData(ctypes.byref(module), _PTX))
    _check(driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"nothing"))
    values = (ctypes.c_uint64 * 3)()
    parameters = (ctypes.c_void_p * 3)(*(ctypes.addressof(values) + 8 * place for place in range(3)))

    def launch(*addresses: int) -> None:
        values[:] = [*addresses]
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(0))
        _check(driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, None))

    return launch


def operate(first: Any, second: Any, output: Any = None) -> Any:
    output = torch.empty_like(first) if output is None else output
    load_kernel()(output.data_ptr(), first.data_ptr(), second.data_ptr())
    return output


class Weighted(torch.nn.Module):  # type: ignore[misc]
    """Stands for a linear layer, a norm or an embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.width = WIDTH
        self.weight = torch.nn.Parameter(torch.empty(WIDTH, WIDTH, device="cuda"), requires_grad=False)

    def forward(self, x: Any) -> Any:
        return operate(x[:, : self.width], self.weight)


class Activation(torch.nn.Module):  # type: ignore[misc]
    def forward(self, gate: Any, up: Any) -> Any:
        return operate(gate, up)


class Attention(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (Weighted() for _ in range(4))
        self.cache = torch.empty(64, WIDTH, device="cuda")

    def project(self, x: Any) -> tuple[Any, Any, Any]:
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def forward(self, query: Any, key: Any, value: Any, output: Any = None) -> Any:
        operate(key, value, self.cache)
        return operate(query, self.cache, output)


class Mlp(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (Weighted() for _ in range(3))
        self.act_fn = Activation()

    def forward(self, x: Any) -> Any:
        return self.down_proj(self.act_fn(self.gate_proj(x), self.up_proj(x)))


class Layer(torch.nn.Module):  # type: ignore[misc]
    """It has 13 modules and 10 tensors, and launches 14 kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.input_norm, self.attention, self.mlp_norm, self.mlp = Weighted(), Attention(), Weighted(), Mlp()

    def before_attention(self, x: Any) -> tuple[Any, Any, Any]:
        return self.attention.project(self.input_norm(x))

    def after_attention(self, x: Any, attended: Any) -> Any:
        x = operate(x, self.attention.o_proj(attended))
        return operate(x, self.mlp(self.mlp_norm(x)))

    def forward(self, x: Any) -> Any:
        return self.after_attention(x, self.attention(*self.before_attention(x)))


class Model(torch.nn.Module):  # type: ignore[misc]
    """With 32 layers it launches 457 kernels."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = Weighted()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(layers))
        self.head = torch.nn.Sequential(*(Weighted() for _ in range(8)))

    def forward(self, x: Any) -> Any:
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)
