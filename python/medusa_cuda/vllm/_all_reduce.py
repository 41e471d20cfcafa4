"""vLLM's all-reduces besides NCCL's."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from vllm import _custom_ops as ops
from vllm.distributed import get_tp_group, parallel_state

import medusa_cuda.torch as medusa
from medusa_cuda.engines import pointer_table
from medusa_cuda.engines.patching import wrapped
from medusa_cuda.torch import _series

_FLASHINFER = "vllm.distributed.device_communicators.flashinfer_all_reduce"
_NCCL_EXCHANGES = ("NoneType", "AgRsAll2AllManager")


def _communicator() -> Any:
    found = getattr(get_tp_group().device_communicator, "ca_comm", None)
    return None if found is None or found.disabled else found


def others() -> list[Any]:
    """Returns the all-reduces in use besides NCCL's and vLLM's own. Graphs need no table for those."""
    members = getattr(get_tp_group().device_communicator, "__dict__", {})
    return [
        one
        for name, one in members.items()
        if name.endswith("_comm") and name not in ("ca_comm", "pynccl_comm")
        if one is not None and not getattr(one, "disabled", False)
    ]


def configure_others() -> None:
    """Call it before each graph's stage. FlashInfer chooses by the node's links, at its first use."""
    kinds = [type(one).__name__ for one in others()]
    module = sys.modules.get(_FLASHINFER)
    workspaces = (getattr(module, name, None) for name in ("_fi_ar_workspace", "_fi_ar_quant_workspace"))
    kinds += (f"FlashInfer's {one.backend}" for one in workspaces if one is not None)
    if kinds and _series.chosen is not None:  # an archive of release 502fec1 has no such config
        medusa.configure(other_all_reduces=kinds)


def exchange_beyond_nccl() -> str | None:
    """Returns the library through which experts exchange tokens, unless that is NCCL."""
    group = getattr(parallel_state, "_EP", None)  # a dense model has none
    manager = type(getattr(getattr(group, "device_communicator", None), "all2all_manager", None)).__name__
    return None if manager in _NCCL_EXCHANGES else manager.removesuffix("All2AllManager")


def _set_up(communicator: Any) -> dict[str, object] | None:
    """It follows the node's links. It chooses kernels, and multicast takes rows of the table."""
    if communicator is None:
        return None
    return {
        "largest": communicator.max_size,
        "fully connected": communicator.fully_connected,
        "multicast": bool(getattr(communicator, "mnnvl_multicast_ptr", 0)),
    }


@contextlib.contextmanager
def unregistered() -> Iterator[None]:
    """For graphs that are never launched: they take no rows, and open no peer's memory."""
    communicator = _communicator()
    with contextlib.ExitStack() as stack:
        if communicator is not None:
            stack.enter_context(
                wrapped(communicator, "_all_reduce_chunk", lambda _, inp, out, *__: out.copy_(inp))
            )
        yield


def table() -> pointer_table.Table:
    """Call it before the first stage."""
    own = _communicator()
    medusa.configure(all_reduce=_set_up(own))
    return pointer_table.Table(own, ops)
