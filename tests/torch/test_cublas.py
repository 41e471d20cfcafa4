"""PyTorch's matrix products on the device against the CPU's, without Medusa."""

import pytest
import torch
from torch.nn import functional

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]

# Each takes a function that makes a tensor of the given shape.
PRODUCTS = {
    "mm": lambda new: torch.mm(new(5, 19), new(19, 37)),
    "mm of transposes": lambda new: torch.mm(new(19, 5).T, new(37, 19).T),
    "mm of slices": lambda new: torch.mm(new(6, 24)[1:, 3:20], new(17, 40)[:, 1:9]),
    "addmm": lambda new: torch.addmm(new(5, 8), new(5, 16), new(16, 8), beta=0.5, alpha=-2),
    "bmm": lambda new: torch.bmm(new(3, 4, 16), new(3, 7, 16).mT),
    "baddbmm": lambda new: torch.baddbmm(new(3, 4, 7), new(3, 4, 9), new(3, 9, 7), beta=2, alpha=0.5),
    "linear": lambda new: functional.linear(new(2, 256), new(40, 256)),
    "linear with a bias": lambda new: functional.linear(new(2, 3, 256), new(40, 256), new(40)),
    "linear with relu": lambda new: torch._addmm_activation(new(40), new(12, 32), new(40, 32).T),
    "mv": lambda new: torch.mv(new(9, 21), new(21)),
    "dot": lambda new: torch.dot(new(300), new(600)[::2]),
}


def quarters(device, dtype):
    """Sums of products of quarters are exact, so only the result is rounded."""
    generator = torch.Generator().manual_seed(1)
    return lambda *shape: (torch.randint(-4, 5, shape, generator=generator) / 4).to(dtype).to(device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_exact(name, dtype):
    expected = PRODUCTS[name](quarters("cpu", torch.float64)).to(dtype)
    torch.testing.assert_close(PRODUCTS[name](quarters("cuda", dtype)).cpu(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_is_the_same_bits_in_any_batch(dtype):
    generator = torch.Generator().manual_seed(1)
    tokens, weights = (torch.randn(rows, 200, generator=generator).to(dtype).cuda() for rows in (11, 48))
    whole = functional.linear(tokens, weights).cpu()
    for size in (1, 2, 8):
        assert torch.equal(functional.linear(tokens[:size], weights).cpu(), whole[:size])
