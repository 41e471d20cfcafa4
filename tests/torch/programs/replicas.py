"""Two processes with no group. Their graphs allocate from a second pool, as engines do for NCCL's memory."""

import json
import os
import tempfile

import torch
import torch.multiprocessing

import medusa_cuda.torch as medusa


def work(rank, meeting):
    medusa.set_ranks(rank, 2, torch.distributed.FileStore(meeting))
    torch.cuda.set_device(rank)
    x = torch.ones(8, device="cuda")
    pool, other_pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.MemPool(), torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(other_pool):
        kept = torch.full_like(x, 7)
    if os.environ["VARIANT"] != "taken":
        kept = None

    def step():
        torch._C._cuda_endAllocateToPool(rank, pool)
        with torch.cuda.use_mem_pool(other_pool):
            middle = torch.empty_like(x)
        torch._C._cuda_beginAllocateCurrentThreadToPool(rank, pool)
        return middle.copy_(x * (rank + 2)) + 1

    graph = medusa.graph("step", step, warmup=0, pool=pool, stream=stream)
    x.fill_(3)
    graph.replay()
    result = {"rank": rank, "shown": graph.outputs.tolist()} | (
        {} if kept is None else {"kept": kept.tolist()}
    )
    os.write(1, f"result {json.dumps(result)}\n".encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (f"{folder}/meeting",), nprocs=2, start_method="fork")
