"""Two ranks whose graphs have all-reduces of torch.distributed."""

import json
import os
import tempfile

import torch
import torch.distributed as distributed
import torch.multiprocessing

import medusa_cuda.torch as medusa


def work(rank, meeting):
    torch.cuda.set_device(rank)
    distributed.init_process_group("nccl", init_method=f"file://{meeting}", rank=rank, world_size=2)
    extra = torch.ones(100, device="cuda") if os.environ["VARIANT"] == "shifted" and rank == 1 else None
    x = torch.ones(8, device="cuda")
    lazy = []

    def step(size):
        if size == 4 and rank == 0 and not lazy:
            lazy.append(torch.ones(1, device="cuda"))
        part = x[:size] * (rank + 1)
        distributed.all_reduce(part)
        return part + 1

    pool = torch.cuda.graph_pool_handle()
    graphs = [medusa.graph(f"step {size}", lambda n=size: step(n), pool=pool) for size in (8, 6, 4, 2)]
    shown = []
    for number in (1, 2):
        x.fill_(number + rank)
        for graph in graphs:
            graph.replay()
            shown += [graph.outputs.tolist(), step(3).tolist()]
    os.write(1, f"result {json.dumps({'rank': rank, 'shown': shown})}\n".encode())
    restored = graphs[1] if graphs[1].restored and os.environ["VARIANT"] == "outlives" else None
    del graphs, graph, extra
    distributed.destroy_process_group()
    if restored is not None:
        try:
            restored.replay()
        except medusa.MedusaError as error:
            os.write(2, f"refused: {error}\n".encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (f"{folder}/meeting",), nprocs=2, start_method="fork")
