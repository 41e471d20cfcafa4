"""The end of start-up, where `medusa capture` compares a normal start with a restored one."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from medusa_cuda import api
from medusa_cuda.torch import _layout, _paths, _scratch, _support, _tracking

_has_begun = False  # once answers have begun, the library has taken the state of memory


def _mark_memory() -> None:
    """Tells the library which memory it need not compare, and where it must excuse no difference."""
    if (
        _has_begun
        or api.get_mode() not in (api.Mode.RECORD, api.Mode.CHECK)
        or not torch.cuda.is_initialized()
        or _support.obstacle() is not None
    ):
        return
    _scratch.mark(_layout.Layout())
    for tensor in _tracking.weights():
        view = _paths.view_of(tensor)
        if view is not None and tensor.numel() != 0 and not _scratch.is_scratch(tensor):
            api.mark_weights(view.address, _tracking.extent(tensor))


def begin_answers() -> bool:
    """Returns whether this start should now give answers. It is true only under `medusa capture`.

    Every rank calls it, outside stages, when start-up work is done and before any request. Memory is compared
    as it is at this call.
    """
    global _has_begun
    _mark_memory()
    is_wanted = api.begin_answers()
    _has_begun |= is_wanted
    return is_wanted


def _flatten(key: str, value: Any) -> Iterator[int | float]:
    if isinstance(value, numbers.Integral):
        yield int(value)
    elif isinstance(value, numbers.Real):
        yield float(value)
    elif isinstance(value, numbers.Complex):
        yield from (float(value.real), float(value.imag))
    elif isinstance(value, torch.Tensor):
        # It is converted on the host, so that giving an answer launches as few kernels as possible.
        host = value.detach().cpu()
        yield from (torch.view_as_real(host.resolve_conj()) if host.is_complex() else host).flatten().tolist()
    elif hasattr(value, "tolist"):  # NumPy's arrays and scalars
        yield from _flatten(key, value.tolist())
    elif isinstance(value, Sequence) and not isinstance(value, str):
        for item in value:
            yield from _flatten(key, item)
    else:
        raise TypeError(
            f"answer {key!r} has a {type(value).__name__}; give bytes, text, numbers, sequences or tensors"
        )


def _encode(key: str, value: object) -> bytes | list[float]:
    if isinstance(value, (bytes, bytearray)):
        return bytes(value)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace")
    flat = list(_flatten(key, value))
    if any(isinstance(one, float) for one in flat):
        return [float(one) for one in flat]
    return " ".join(f"{one:d}" for one in flat).encode()


def answer(key: str, value: object, *, eager: bool = False) -> None:
    """Hands in something that the program has computed, after `begin_answers` has returned true.

    `value` is bytes, text, a number, a tensor, or a sequence of numbers or tensors. Floating-point numbers
    may differ between starts by noise, and everything else must be equal. `eager` says that computing it ran
    the paths that use no graph.
    """
    api.put_answer(key, _encode(key, value), eager=eager)


def ready() -> None:
    """Start-up is over. `medusa capture` stops the program once every rank has called this."""
    _mark_memory()
    api.ready()
