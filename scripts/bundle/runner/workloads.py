"""Captures and restores the kinds of kernel that engines use on an H100.

The programs are in tests/gpu/workloads. Each is deterministic and leaves nothing behind in its stages. So a
capture that fails, or that makes a stage always run, is a false alarm, and fails the step.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from .job import FailedError, Job, SkippedError
from .pytorch import use_pytorch
from .report import origin_of

Json = dict[str, Any]
NO_FP8 = "the emulator's cuBLASLt has no FP8 products"
NO_CUDNN = "cuDNN does not run on the emulator"
EVIDENCE = ("starts", "answers", "harmless_bytes", "noisy_bytes", "repaired_bytes", "noisy_answers")


class Workload(NamedTuple):
    name: str
    emulator_lacks: str | None = None
    is_cold: bool = False  # its library is first used inside a stage, and not in a profiling pass before it
    has_programmatic_edges: bool = False

    @property
    def step_name(self) -> str:
        return f"{self.name}_cold" if self.is_cold else self.name


WORKLOADS = (
    Workload("compiled"),  # it takes the longest, so it begins first
    Workload("bf16_products"),
    Workload("cudnn_attention", NO_CUDNN),
    Workload("flash_attention"),
    Workload("fp8_products", NO_FP8),
    Workload("fp8_row_scales", NO_FP8),
    Workload("triton_tensor_maps", "the emulator cannot copy through tensor maps, and has no wgmma"),
    Workload("triton_clusters"),
    Workload("programmatic_edges", has_programmatic_edges=True),
    Workload("bf16_products", is_cold=True),
    Workload("cudnn_attention", NO_CUDNN, is_cold=True),
    Workload("fp8_products", NO_FP8, is_cold=True),
)


def _result(job: Job, label: str, command: list[str], variables: dict[str, str] | None = None) -> Json:
    """Libraries may print too, so the program marks its own line."""
    (line,) = re.findall("^result (.*)", job.output_of(label, command, variables), re.MULTILINE)
    job.write_log(line)
    result: Json = json.loads(line)
    if "skipped" in result:
        raise SkippedError(result["skipped"])
    return result


def _describe(job: Job, archive: Path, normal: Json) -> tuple[list[Json], int]:
    """Adds what capture found to the figures. Returns the stages, and how many edges are programmatic."""
    medusa = job.machine.medusa
    job.supervise([medusa, "inspect", archive])
    shown = json.loads(job.output_of("inspect", [medusa, "inspect", "--json", archive]))
    stages = shown["ranks"][0]["stages"]
    graphs = [graph for stage in stages for graph in stage.get("graphs", ())]
    drawings = (job.output_of("inspect", [medusa, "inspect", "--dot", one["key"], archive]) for one in graphs)
    edges = sum(drawing.count("style=dashed") for drawing in drawings)
    kernels = sorted({kernel["name"] for stage in stages for kernel in stage.get("kernels", ())})
    job.write_log("".join(f"kernel {name[:200]}\n" for name in kernels))
    nodes = sum(graph["nodes"] for graph in graphs)
    job.figures += (
        f"{job.name}, {origin_of(normal['device'])}, PyTorch {normal['pytorch']}",
        f"  saved graphs {len(graphs)}, nodes {nodes}, kernels {len(kernels)}, programmatic edges {edges}",
        "  " + ", ".join(f"{name} {shown['evidence'][name]}" for name in EVIDENCE),
    )
    return stages, edges


def run_workload(job: Job, workload: Workload) -> str:
    use_pytorch(job)
    job.variables |= {
        "OMP_NUM_THREADS": "2",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }  # workloads share the cores
    program = [
        job.machine.python,
        str(job.machine.bundle / "share/tests/gpu/workloads/main.py"),
        workload.name,
    ]
    if job.machine.is_emulated and workload.emulator_lacks:
        if workload.is_cold:
            raise SkippedError(workload.emulator_lacks)
        as_h100 = {"MEDUSA_EMULATOR_COMPUTE_CAPABILITY": "9.0"}
        checked = _result(job, "the rehearsal", [*program, "--rehearse"], as_h100)["checked"]
        raise SkippedError(f"{workload.emulator_lacks}. It was only checked that {checked}")
    program += ["--small"] * job.machine.is_emulated + ["--cold"] * workload.is_cold

    # The normal start comes first. It shows whether the program works at all, and fills the compile caches.
    medusa, archive, report = str(job.machine.medusa), job.folder / "saved.medusa", job.folder / "report.json"
    normal = _result(job, "the start without Medusa", program)
    job.output_of("capture", [medusa, "capture", "-o", archive, "--", *program])
    stages, edges = _describe(job, archive, normal)
    under_medusa = [medusa, "run", str(archive), "--report", str(report), "--", *program]
    restored = _result(job, "the restored start", under_medusa)

    if differing := [
        name for name, digest in normal["outputs"].items() if restored["outputs"][name] != digest
    ]:
        raise FailedError(f"the restored start computed other bits for {', '.join(differing)}")
    outcomes = json.loads(report.read_text())["ranks"][0]["stages"]
    ran = {one["name"]: one["message"] or one["outcome"] for one in outcomes if one["outcome"] != "restored"}
    # A library that sets itself up in a stage leaves state behind, so that stage may rightly always run.
    set_up = ran.pop(stages[0]["name"], None) if workload.is_cold and not stages[0]["saved"] else None
    if ran:
        raise FailedError("\n".join(f"stage {name} was not restored: {why}" for name, why in ran.items()))
    if workload.has_programmatic_edges and edges == 0:
        raise FailedError("the saved graphs have no programmatic edge")
    summary = (
        f"{len(stages) - bool(set_up)} of {len(stages)} stages restored, and the outputs are the same bits"
    )
    return f"{summary}; the first always runs: {set_up}" if set_up else summary
