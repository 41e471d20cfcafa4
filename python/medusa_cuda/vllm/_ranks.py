"""The ranks that restore together: all of a model's workers, those of its data-parallel engines included.

A dense model's data-parallel engines, its replicas, share no group. Each compiles kernels for its own GPU's
number, so each needs its own ranks in the archive. They vote through a store that their launcher keeps.
"""

import inspect
import os
import socket
from typing import Any

from medusa_cuda.engines import gate, patching
from medusa_cuda.vllm import _config

_LAUNCH = "vllm.v1.engine.utils:CoreEngineProcManager.__init__"
_REPLICAS = "MEDUSA_VLLM_REPLICAS"  # the first replica's index, their number, and the store's port
_LOOPBACK = "127.0.0.1"


def install() -> None:
    if gate.missing_seam({_LAUNCH: ("local_engine_count", "start_index", "vllm_config")}) is None:
        patching.wrap_seam(_LAUNCH, _launch)


def _has_own_launcher(parallel: Any) -> bool:
    return getattr(parallel, "distributed_executor_backend", "mp") in ("uni", "mp")


def objection_to_replicas(parallel: Any, count: int) -> str | None:
    """The launcher's store is on loopback, so a server's replicas must be this host's `count`."""
    has_own_server = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
    if not _has_own_launcher(parallel):
        return "Medusa does not support replicas of a dense model (--data-parallel-size) with Ray's executor"
    if parallel.nnodes > 1 or (count != parallel.data_parallel_size and not has_own_server):
        return "Medusa does not support replicas of a dense model (--data-parallel-size) on several hosts"
    return None


def _launch(original: Any, manager: Any, *arguments: Any, **named: Any) -> None:
    from torch.distributed import TCPStore

    given = inspect.signature(original).bind(manager, *arguments, **named).arguments
    count, config = given["local_engine_count"], given["vllm_config"]
    has_replicas = config.parallel_config.data_parallel_size > 1 and not config.model_config.is_moe
    if has_replicas and (reason := objection_to_replicas(config.parallel_config, count)) is not None:
        gate.decline(_config.ENGINE.name, reason)
    if count == 1 or not has_replicas or gate.has_declined():
        original(manager, *arguments, **named)
        return
    listener = socket.create_server((_LOOPBACK, 0))  # the store's own would listen on every interface
    port = listener.getsockname()[1]
    manager.medusa_store = TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    os.environ[_REPLICAS] = f"{given['start_index']} {count} {port}"
    try:
        original(manager, *arguments, **named)
    finally:
        del os.environ[_REPLICAS]


def join_replicas(worker: Any) -> None:
    """Call it before the worker sets up its device."""
    if _REPLICAS not in os.environ:
        return
    from torch.distributed import TCPStore, default_pg_timeout

    import medusa_cuda.torch as medusa

    first, count, port = map(int, os.environ[_REPLICAS].split())
    parallel = worker.vllm_config.parallel_config
    rank = (parallel.data_parallel_index - first) * parallel.world_size + worker.rank
    medusa.set_ranks(rank, count * parallel.world_size, TCPStore(_LOOPBACK, port, timeout=default_pg_timeout))


def are_on_one_host(parallel: Any) -> bool:
    """Returns false if the ranks may be on several. It reads only settings that all ranks share."""
    is_alone = getattr(parallel, "nnodes", 1) == getattr(parallel, "data_parallel_size", 1) == 1
    return is_alone and _has_own_launcher(parallel)


def is_speaker(worker: Any) -> bool:
    """Returns true for the first of the ranks that vote together."""
    parallel = worker.vllm_config.parallel_config
    index = getattr(parallel, "data_parallel_index", 0)
    if _REPLICAS in os.environ:
        is_first = index == int(os.environ[_REPLICAS].split()[0])
    else:  # vLLM tells a dense model's replica that it is the only one
        is_first = index == 0 or parallel.data_parallel_size == 1
    return bool(is_first and worker.rank == 0)
