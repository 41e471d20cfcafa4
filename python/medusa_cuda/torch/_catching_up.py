"""Warms up a graph that has no warm-up of its own, if it relied on that of a stage which was skipped."""

from collections.abc import Callable

import torch

from medusa_cuda.torch import _layout, _lazy_state, _random
from medusa_cuda.torch._paths import Inventory, Roots

_MOST_BYTES = 16 << 20  # of a tensor whose contents are put back


def warm_up(function: Callable[[], object], roots: Roots, stream: torch.cuda.Stream | None) -> None:
    """Code cannot be compiled under stream capture, so this calls `function` once before that. A normal start
    does not make this call, so its random numbers and its writes to earlier tensors are undone."""
    inventory = Inventory(roots)
    tensors = (one.tensor() for one in inventory.tensors)
    earlier = [
        (one, one.detach().to("cpu", copy=True))
        for one in tensors
        if one is not None and not isinstance(one, torch.nn.Parameter) and one.nbytes <= _MOST_BYTES
    ]
    torch.cuda.synchronize()
    with (
        torch.random.fork_rng([torch.cuda.current_device()]),
        _random.undone([one for _, one in inventory.generators]),
    ):
        with torch.cuda.stream(stream or _lazy_state.side_stream()):
            function()
        torch.cuda.synchronize()
    with torch.inference_mode():
        for tensor, contents in earlier:
            if tensor.shape == contents.shape and not _has_bytes(tensor, contents):
                tensor.copy_(contents)
    _layout.release_cache(collect=True)


def _has_bytes(tensor: torch.Tensor, contents: torch.Tensor) -> bool:
    now, was = (one.cpu().flatten().contiguous().view(torch.uint8) for one in (tensor, contents))
    return bool(torch.equal(now, was))
