"""PyTorch's and Triton's own kernels, on the device, against PyTorch on the CPU."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def random(*shape, dtype, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_matches(found, expected, dtype):
    assert found.is_cuda
    tolerance = TOLERANCES[dtype] if expected.is_floating_point() else 0
    torch.testing.assert_close(found.cpu(), expected, rtol=tolerance, atol=tolerance)


def rows(x):
    return torch.tensor([4, 0, 2], device=x.device)


# Each takes two tensors of 5 by 136.
OPERATORS = {
    "fill": lambda x, y: torch.full_like(x, 1.5),
    "arange": lambda x, y: torch.arange(3, 200, device=x.device).to(x.dtype),
    "casts": lambda x, y: (x * 8).long().int().double().bfloat16().half().float() + (y > 0).to(torch.uint8),
    "fp8": lambda x, y: x.to(torch.float8_e4m3fn).to(x.dtype),
    "transpose": lambda x, y: x.t().contiguous(),
    "arithmetic": lambda x, y: (x * y - x) / (y.abs() + 1) + -y[0],
    "functions": lambda x, y: torch.stack([x.exp(), x.sin(), x.cos(), x.tanh(), x.pow(2), x.abs().rsqrt()]),
    "activations": lambda x, y: torch.cat([F.silu(x), F.gelu(y), x.sigmoid()], dim=1),
    "where": lambda x, y: torch.where((x > y) & (x != 0), x, y).masked_fill(y < -1, 7).clamp(-1, 2),
    "sums": lambda x, y: torch.cat([x.sum(1), x.mean(0), x.amax(1), y.sum().view(1)]),
    "argmax": lambda x, y: torch.cat([x.argmax(1), (x > 2).any(1), (x > -3).all(1)]),
    "softmax": lambda x, y: torch.cat([x.softmax(1), y.log_softmax(1), x.softmax(0)]),
    "long softmax": lambda x, y: x.repeat(1, 20).log_softmax(1),
    "norms": lambda x, y: torch.cat([F.layer_norm(x, [136], y[0], y[1]), F.rms_norm(x, [136], y[0], 1e-5)]),
    "index": lambda x, y: torch.cat([x[rows(x)], x.index_select(0, rows(x)), F.embedding(rows(x), y)]),
    "index_copy": lambda x, y: x.index_copy(0, rows(x), y[:3]).index_put([rows(x)[:1]], y[4]),
    "gather": lambda x, y: x.scatter(1, rows(x)[None], y.gather(1, rows(x)[None] + 9)),
    "triu": lambda x, y: x.triu(1) + y.tril(),
    "cumsum": lambda x, y: torch.cat([x.float().cumsum(1), y.float().flatten().cumsum(0).view(5, -1)]),
    "sort": lambda x, y: torch.cat([x.sort(stable=True).indices.flatten(), y.flatten().argsort(stable=True)]),
    "topk": lambda x, y: x.topk(7).values,
}


@each_dtype
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_matches_the_cpu(name, dtype):
    x, y = random(5, 136, dtype=dtype), random(5, 136, dtype=dtype, seed=1)
    assert_matches(OPERATORS[name](x.cuda(), y.cuda()), OPERATORS[name](x, y), dtype)


def test_random_numbers_follow_their_seed_and_distribution():
    def draw():
        torch.cuda.manual_seed(7)
        weights = torch.tensor([0.0, 1.0, 3.0], device="cuda").expand(4096, 3)
        samples = [
            torch.rand(4096, device="cuda"),
            torch.randn(4096, device="cuda").square(),
            F.dropout(torch.ones(4096, device="cuda"), 0.25).eq(0).float(),
            torch.multinomial(weights, 1).flatten().float(),
        ]
        return torch.stack(samples).cpu()

    first = draw()
    assert torch.equal(first, draw())
    torch.testing.assert_close(first.mean(1), torch.tensor([0.5, 1.0, 0.25, 1.75]), rtol=0.1, atol=0)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [(SDPBackend.FLASH_ATTENTION, dtype) for dtype in (torch.float16, torch.bfloat16)]
    + [(SDPBackend.EFFICIENT_ATTENTION, dtype) for dtype in TOLERANCES],
    ids=str,
)
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (1, 300)])
def test_fused_attention_matches_the_cpu(backend, dtype, queries, keys):
    inputs = [random(1, 2, n, 64, dtype=dtype, seed=seed) for seed, n in enumerate([queries, keys, keys])]
    with sdpa_kernel(backend):
        found = F.scaled_dot_product_attention(*[x.cuda() for x in inputs], is_causal=queries > 1)
    expected = F.scaled_dot_product_attention(*[x.float() for x in inputs], is_causal=queries > 1)
    assert_matches(found, expected.to(dtype), dtype)


@each_dtype
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_llama_matches_the_cpu(attention, dtype):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.05,
        attn_implementation=attention,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(dtype).eval()

    @torch.no_grad()
    def prefill_and_decode(device):
        tokens = torch.arange(18).view(2, 9).to(device)
        prefill = model.to(device)(tokens[:, :8], use_cache=True)
        decode = model(tokens[:, 8:], past_key_values=prefill.past_key_values)
        return torch.cat([prefill.logits, decode.logits], dim=1)

    expected = prefill_and_decode("cpu")
    assert_matches(prefill_and_decode("cuda"), expected, dtype)


@pytest.fixture
def triton_tools(monkeypatch):
    """conda-forge's Triton finds neither the emulator nor an assembler for compute capability 12.0."""
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", f"{sys.prefix}/lib")
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", f"{sys.prefix}/bin/ptxas")


@pytest.mark.usefixtures("triton_tools")
@each_dtype
def test_a_triton_product_matches_the_cpu(dtype):
    import triton
    import triton.language as tl

    @triton.jit
    def product(a, b, out, depth, SIZE: tl.constexpr):
        rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
        total = tl.zeros((SIZE, SIZE), tl.float32)
        for k in range(0, depth, SIZE):
            left = tl.load(a + rows * depth + k + columns, eviction_policy="evict_last")
            total += tl.dot(left, tl.load(b + (k + rows) * SIZE + columns))
        tl.store(out + rows * SIZE + columns, total - tl.max(total, 1)[:, None])

    # Whole numbers, which tf32 holds exactly.
    a, b = random(32, 96, dtype=dtype).round(), random(96, 32, dtype=dtype, seed=1).round()
    found = torch.empty(32, 32, device="cuda")
    product[(1,)](a.cuda(), b.cuda(), found, 96, 32)
    expected = a.float() @ b.float()
    assert torch.equal(found.cpu(), expected - expected.amax(1, keepdim=True))
