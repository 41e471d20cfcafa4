"""Runs the benchmarks. A missed target is not a failure."""

from .job import FailedError, Job, text_of


def run_benchmarks(job: Job, selection: str) -> str:
    """`selection` is Google Benchmark's filter. The rows that were printed are kept even if time runs out."""
    size = "--quick" if job.machine.is_emulated else "--benchmark_repetitions=3"
    program, output = job.machine.bundle / "libexec/tests/medusa-bench", job.folder / "rows"
    problem = job.supervise([program, size, f"--benchmark_filter={selection}"], output=output)
    rows = text_of(output).rstrip()
    job.figures += (f"{job.name}:", rows)
    if problem:
        raise FailedError(problem)
    unjudged = rows.count(" needs a GPU (") + rows.count(" no target (")
    return (
        f"{rows.count(' met (')} targets met, {rows.count(' MISSED (')} missed, {unjudged} figures not judged"
    )
