"""Stock PyTorch on the test bench, without Medusa: the device must compute what the CPU computes."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

OPERATIONS = {
    "arithmetic": lambda x: (x * 2 + 1) / (x.abs() + 1),
    "activation": lambda x: functional.silu(x) + functional.gelu(x),
    "reduction": lambda x: x.sum(1) + x.amax(1),
    "softmax": lambda x: x.softmax(-1),
    "norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "indexing": lambda x: torch.cat([x[torch.tensor([3, 1], device=x.device)], x.flip(0)]),
    "sort": lambda x: x.sort().values,
    "matmul": lambda x: functional.linear(x, x, x[:, 0].contiguous()),
}


def run_in_own_process(function, *arguments, **variables):
    """Calls a function of this file in a new interpreter, for settings that are read only once."""
    command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | variables)


def expect_success(*processes):
    try:
        assert [process.wait(timeout=240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_match_the_cpu(name, dtype):
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(1)).to(dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    found = OPERATIONS[name](x.cuda()).cpu()
    torch.testing.assert_close(found, OPERATIONS[name](x), atol=tolerance, rtol=tolerance)


def test_a_kernel_compiled_by_nvrtc_matches_the_cpu():
    x = torch.linspace(0.1, 3, 16)
    torch.testing.assert_close(torch.special.i0e(x.cuda()).cpu(), torch.special.i0e(x))


def test_streams_events_and_pinned_memory():
    source = torch.arange(4096.0).pin_memory()
    result = torch.empty(4096, pin_memory=True)
    assert source.is_pinned()
    assert not torch.empty(1).is_pinned()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        start = first.record_event(torch.cuda.Event(enable_timing=True))
        doubled = source.to("cuda", non_blocking=True) * 2
    second.wait_stream(first)
    with torch.cuda.stream(second):
        result.copy_(doubled + 1, non_blocking=True)
        end = second.record_event(torch.cuda.Event(enable_timing=True))
    end.synchronize()
    assert torch.equal(result, source * 2 + 1)
    assert start.elapsed_time(end) > 0


def test_a_pool_has_its_own_segments():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = torch.empty(1024, device="cuda")
    outside = torch.empty(1024, device="cuda")

    def pool_of(tensor):
        (segment,) = (
            one
            for one in torch.cuda.memory_snapshot()
            if 0 <= tensor.data_ptr() - one["address"] < one["total_size"]
        )
        return tuple(segment["segment_pool_id"])

    assert pool_of(inside) == pool.id
    assert pool_of(outside) == (0, 0)


def test_running_out_of_memory_is_an_exception():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")
    assert torch.ones(4, device="cuda").sum().item() == 4


def test_a_graph_replays_on_new_inputs_with_new_random_numbers():
    x = torch.zeros(4096, device="cuda")
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        y = x + torch.rand_like(x)
    count = ctypes.c_size_t()
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuGraphGetNodes(ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(count)) == 0
    assert count.value == 2

    torch.cuda.manual_seed(7)
    expected = [torch.rand_like(x).cpu() for _ in range(2)]
    assert abs(expected[0].mean() - 0.5) < 0.02
    assert not torch.equal(*expected)
    torch.cuda.manual_seed(7)
    for step, noise in enumerate(expected):
        x.fill_(step)
        graph.replay()
        assert torch.equal(y.cpu(), noise + step)


def test_nvml_describes_the_same_device():
    pynvml = pytest.importorskip("pynvml")
    properties = torch.cuda.get_device_properties(0)
    held = torch.empty(1 << 20, device="cuda")
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
    assert pynvml.nvmlDeviceGetName(device) == properties.name
    assert pynvml.nvmlDeviceGetCudaComputeCapability(device) == (properties.major, properties.minor)
    assert pynvml.nvmlDeviceGetPciInfo(device).bus == properties.pci_bus_id
    assert pynvml.nvmlDeviceGetMemoryInfo(device).used >= held.nbytes
    assert os.getpid() in [one.pid for one in pynvml.nvmlDeviceGetComputeRunningProcesses(device)]
    pynvml.nvmlShutdown()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tiny_llama_matches_the_cpu(dtype):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    model = transformers.LlamaForCausalLM(config).to(dtype).eval()
    tokens = torch.randint(64, (2, 5))
    with torch.no_grad():
        expected = model(tokens).logits
        found = model.cuda()(tokens.cuda()).logits.cpu()
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def grow_and_shrink():
    small = torch.full((1 << 19,), 3, dtype=torch.int32, device="cuda")
    large = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    large[-4:] = 5
    assert large[-4:].tolist() == [5] * 4
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    free = torch.cuda.mem_get_info()[0]
    del large
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] >= free + (40 << 20)
    assert small[-4:].tolist() == [3] * 4


def test_expandable_segments():
    expect_success(run_in_own_process(grow_and_shrink, PYTORCH_ALLOC_CONF="expandable_segments:True"))


def be_a_rank(rank, store):
    rank = int(rank)
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2, device_id=device)
    x = torch.full((8,), rank + 1.0, device=device)
    gathered = torch.empty(16, device=device)
    dist.all_gather_into_tensor(gathered, x)
    assert gathered.tolist() == [1] * 8 + [2] * 8
    assert gathered.to(1 - rank).tolist() == gathered.tolist()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = x * 2
        dist.all_reduce(total)
        total += 1
    for step in range(2):
        x.fill_(rank + step)
        graph.replay()
        assert total.tolist() == [2 * (2 * step + 1) + 1] * 8
    dist.barrier()
    del graph  # a communicator waits for the graphs that captured it
    dist.destroy_process_group()


def test_two_ranks_run_collectives_eagerly_and_in_a_graph(tmp_path):
    expect_success(
        *(
            run_in_own_process(be_a_rank, rank, tmp_path / "store", MEDUSA_EMULATOR_DEVICES="2")
            for rank in range(2)
        )
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
