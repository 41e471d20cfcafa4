"""LoRA: its buffers' addresses, and an adapter for capture's answers."""

import contextlib
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch

from medusa_cuda.engines import patching
from medusa_cuda.sglang import _seams

_ADAPTER = "medusa-answers"
_BUFFERS = [f"{layer}{side}_buffer" for layer in ("", "embedding_", "lm_head_") for side in "AB"]


class _Sorted(set[str]):
    def __iter__(self) -> Iterator[str]:
        return iter(sorted(set.__iter__(self)))

    def __sub__(self, other: Set[Any]) -> "_Sorted":
        return _Sorted(set.__sub__(self, other))


def make_buffers(original: Callable[..., None], pool: Any, *arguments: Any, **named: Any) -> None:
    """SGLang allocates them in the order of a set of names, which differs from process to process."""
    names, pool.target_modules = pool.target_modules, _Sorted(pool.target_modules)
    try:
        original(pool, *arguments, **named)
    finally:
        pool.target_modules = names


def _tensors(thing: object) -> Iterator[torch.Tensor]:
    if isinstance(thing, torch.Tensor):
        yield thing
    elif isinstance(thing, (dict, list)):
        for one in thing.values() if isinstance(thing, dict) else thing:
            yield from _tensors(one)


@contextlib.contextmanager
def adapter(manager: Any) -> Iterator[str]:
    """Yields the id of an adapter of the highest rank, with fixed weights for every layer that can have one.

    It is loaded without weights, and its slot is then filled, so that no model's layout has to be known.
    """
    reference = patching.find(_seams.ADAPTER)(
        lora_id=_ADAPTER, lora_name=_ADAPTER, lora_path=_ADAPTER, pinned=False
    )
    rank, pool = manager.max_lora_rank, manager.memory_pool
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(manager.target_modules),
    }
    loaded = manager.load_lora_adapter_from_tensors(reference, {}, config)
    if not loaded.success:
        raise RuntimeError(f"an adapter could not be loaded: {loaded.error_message}")
    try:
        manager.fetch_new_loras({_ADAPTER})
        slot, generator = pool.get_buffer_id(_ADAPTER), torch.Generator().manual_seed(0)
        for buffer in _tensors([getattr(pool, name) for name in _BUFFERS]):
            matrix = torch.randn(buffer.shape[-2:], generator=generator) / (4 * buffer.shape[-1] ** 0.5)
            buffer[slot].copy_(matrix)
        manager._notify_lora_slots_updated({slot})
        torch.cuda.synchronize()
        yield _ADAPTER
    finally:
        manager.unload_lora_adapter(reference)
