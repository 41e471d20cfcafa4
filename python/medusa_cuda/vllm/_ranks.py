"""The ranks that restore together: all of a model's workers, those of its data-parallel engines included.

A dense model's data-parallel engines never meet, so each has ranks of its own.
"""

from typing import Any, TypeVar

T = TypeVar("T")


def gather(own: T) -> list[T]:
    """Returns the value of every rank."""
    import torch
    from vllm.distributed import get_world_group

    values = [own] * get_world_group().world_size
    if len(values) > 1:
        torch.distributed.all_gather_object(values, own, group=get_world_group().cpu_group)
    return values


def are_on_one_host(parallel: Any) -> bool:
    """Returns false if the ranks may be on several. It reads only settings that all ranks share."""
    has_own_launcher = getattr(parallel, "distributed_executor_backend", "mp") in ("uni", "mp")
    return (
        has_own_launcher and getattr(parallel, "nnodes", 1) == getattr(parallel, "data_parallel_size", 1) == 1
    )
