"""Starts one workload as an engine would: a profiling pass, a graph for each batch size, and then requests.

It checks its outputs against a reference on the host, and prints their digests for the GPU bundle to compare.
"""

import argparse
import functools
import gc
import hashlib
import json
import pkgutil
from collections.abc import Iterator

import torch
from workload import FULL, SMALL, Workload, exact, random

import medusa_cuda.torch as medusa

# Each is imported only when it is used, so that a fault in one library costs no other workload.
WORKLOADS = {
    "bf16_products": "products:Bf16Products",
    "fp8_products": "products:Fp8Products",
    "fp8_row_scales": "products:Fp8RowScales",
    "flash_attention": "attention:FlashAttention",
    "cudnn_attention": "attention:CudnnAttention",
    "triton_clusters": "triton_kernels:TritonClusters",
    "triton_tensor_maps": "triton_kernels:TritonTensorMaps",
    "programmatic_edges": "triton_kernels:ProgrammaticEdges",
    "compiled": "compiled:Compiled",
}
Graphs = dict[int, medusa.Graph]  # by their rows


def capture(workload: Workload, inputs: torch.Tensor, sizes: list[int], *, is_cold: bool) -> Graphs:
    medusa.track(workload, inputs=inputs)
    shared = torch.cuda.graph_pool_handle()
    graphs: Graphs = {}
    for rows in sizes:
        # A cold first stage may always run, and would then take the others in its pool with it.
        pool = None if is_cold and not graphs else shared
        graphs[rows] = medusa.graph(f"rows/{rows}", functools.partial(workload, inputs[:rows]), pool=pool)
    return graphs


def outputs_for(
    workload: Workload, inputs: torch.Tensor, graphs: Graphs, seed: int
) -> Iterator[tuple[str, torch.Tensor]]:
    """Runs every graph on new inputs, and then the eager code for every size."""
    inputs.copy_(random(*inputs.shape, seed=seed))
    for rows, graph in graphs.items():
        graph.replay()
        yield f"graph/{rows}", exact(graph.outputs)
    for rows in graphs:
        yield f"eager/{rows}", exact(workload(inputs[:rows]))


def serve(workload: Workload, inputs: torch.Tensor, graphs: Graphs) -> dict[str, str]:
    digests = {}
    for seed in (101, 102):
        for name, output in outputs_for(workload, inputs, graphs, seed):
            expected = workload.reference(exact(inputs[: len(output)]))
            error = float((output - expected).norm() / expected.norm())
            assert error < workload.tolerance, f"{name} differs from the reference by {error:.1%}"
            digests[f"{name}/{seed}"] = hashlib.sha256(output.numpy().tobytes()).hexdigest()[:16]
    for rows in graphs:
        workload.check_code(inputs[:rows])
    return digests


def run(options: argparse.Namespace) -> dict[str, object]:
    kind = pkgutil.resolve_name(WORKLOADS[options.workload])
    if torch.cuda.get_device_capability() < kind.capability:
        return {"skipped": "it needs a GPU of compute capability {}.{} or later".format(*kind.capability)}
    sizes = SMALL if options.small else FULL
    workload = kind(sizes)
    all_rows = [max(rows, kind.least_rows) for rows in sizes.rows]
    inputs = random(all_rows[0], sizes.width, seed=0).cuda()
    if options.rehearse:
        (checked,) = {workload.rehearse(inputs[:rows]) for rows in all_rows}
        return {"checked": checked}

    if not options.cold:
        workload(inputs)
    gc.freeze()  # which makes the collections around each stage quick
    graphs = capture(workload, inputs, all_rows, is_cold=options.cold)
    if medusa.begin_answers():
        for name, output in outputs_for(workload, inputs, graphs, seed=100):
            medusa.answer(name, output[:, ::15], eager=name.startswith("eager"))
    medusa.ready()
    outputs = serve(workload, inputs, graphs)
    return {"device": torch.cuda.get_device_name(), "pytorch": torch.__version__, "outputs": outputs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--small", action="store_true", help="use sizes that the emulator runs quickly")
    parser.add_argument("--cold", action="store_true", help="leave out the profiling pass")
    parser.add_argument("--rehearse", action="store_true", help="only check what needs no GPU")
    with torch.no_grad():
        print("result", json.dumps(run(parser.parse_args())))


if __name__ == "__main__":
    main()
