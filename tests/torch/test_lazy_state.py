"""What the package has PyTorch create before a stage. cuDNN does not run on the emulator, so these tests
stand in for the calls that would reach it."""

import threading

import pytest
import torch
from torch.nn.attention import SDPBackend

import medusa_cuda.torch as medusa


def on_new_thread(work):
    """Handles belong to threads, so a new one has none yet."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize(
    ("choice", "handles"), [(SDPBackend.CUDNN_ATTENTION, 1), (SDPBackend.FLASH_ATTENTION, 0)], ids=str
)
def test_cudnn_starts_once_and_before_the_stage_if_attention_would_use_it(monkeypatch, choice, handles):
    calls = []
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *_: choice.value)
    monkeypatch.setattr(torch, "cudnn_affine_grid_generator", lambda *arguments: calls.append(arguments))
    seen = on_new_thread(lambda: [medusa.value(f"{choice} {i}", lambda: len(calls)) for i in range(2)])
    assert seen == [handles, handles]


def test_a_bfloat16_product_comes_before_the_stage(monkeypatch):
    types = set()
    multiply = torch.mm

    def noting(first, second, **more):
        result = multiply(first, second, **more)
        types.add(str(first.dtype))
        return result

    monkeypatch.setattr(torch, "mm", noting)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert medusa.value("products", lambda: sorted(types)) == ["torch.bfloat16", "torch.float32"]
