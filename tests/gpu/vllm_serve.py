"""Captures stock `vllm serve` from empty caches, and compares a normal start with a restored one.

It prints figures for the GPU bundle's report, and leaves each start's log in FOLDER. tests/engines must be on
PYTHONPATH.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from conftest import MODELS, Client, Server, Start, write_model

EVIDENCE = (
    "starts",
    "graphs",
    "graphs_reached_by_answers",
    "harmless_bytes",
    "noisy_bytes",
    "repaired_bytes",
)
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_USE_LAYERNAME": "0",  # it needs PyTorch 2.14
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # the volumes have no FlashInfer
    # Without these, vLLM and the compilers keep their caches under HOME.
    **dict.fromkeys(("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TRITON_HOME", "TRITON_CACHE_DIR")),
}
EMULATED_VARIABLES = {"MEDUSA_EMULATOR_PTX_DIRECTORY": f"{sys.prefix}/vllm-ptx", "OMP_NUM_THREADS": "1"}
# vLLM's defaults decide all else, such as the graphs' sizes, the attention backend and the KV cache.
SIZES = ["--max-model-len", "128"]
EMULATED_GRAPHS = {
    "prefill_cudagraph_capture_token_sizes": [8],
    "decode_cudagraph_capture_request_sizes": [1],
}
EMULATED_SIZES = [
    *("--max-model-len", "32", "--max-num-batched-tokens", "32", "--max-num-seqs", "2"),
    *("--compilation-config", json.dumps(EMULATED_GRAPHS)),
]


def ask(client: Client) -> tuple[float, list[object]]:
    """Returns when the server was ready, and its answers. One request at a time makes them repeat exactly."""
    return time.monotonic(), [client.complete(list(range(5, 5 + length))) for length in (2, 7, 20)]


def home(folder: Path) -> dict[str, Path]:
    folder.mkdir(exist_ok=True)
    return {"HOME": folder, "TORCHINDUCTOR_CACHE_DIR": folder / "inductor"}


def timed(label: str, start: Callable[..., Start], its_home: Path) -> Start:
    began = time.monotonic()
    started = start(**home(its_home))
    print(f"  {label} was ready after {started.answers[0] - began:.1f} s.")
    return started


def describe_machine() -> str:
    """It asks in another process, so that this one holds no GPU memory while vLLM measures what is free."""
    code = (
        "import importlib.metadata as m, torch; "
        "print(torch.cuda.get_device_name(), torch.__version__, m.version('vllm'), sep='\\n')"
    )
    device, pytorch, vllm = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-3:]
    return (
        f"{'emulated' if 'emulated' in device else f'measured on {device}'}: vLLM {vllm}, PyTorch {pytorch}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path, help="in place of a Qwen3 of width 128 with random weights")
    parser.add_argument("--emulated", action="store_true", help="use few and small graphs")
    options = parser.parse_args()
    folder, layers = options.folder, 2 if options.emulated else 8
    model = options.model or write_model(folder / "model", **MODELS["qwen3"], num_hidden_layers=layers)
    print(f"{describe_machine()}, {options.model or f'a Qwen3 of width 128 with {layers} layers'}")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += EMULATED_SIZES if options.emulated else SIZES
    server = Server(folder, command, ask, **VARIABLES | (EMULATED_VARIABLES if options.emulated else {}))

    began = time.monotonic()
    capture = server.until_exit(["capture", "-o", server.archive], **home(folder / "home"))
    if capture.status != 0:
        sys.exit(f"the capture failed: {''.join(capture.lines()[-1:])}")
    evidence = json.loads(server.inspect())["evidence"]
    print(f"  The capture took {time.monotonic() - began:.0f} s, from empty caches.")
    print("  " + ", ".join(f"{name} {evidence[name]}" for name in EVIDENCE))
    restored = timed("A restored start with empty caches", server.restore, folder / "empty-home")
    normal = timed("A normal start with warm caches", server.normal, folder / "home")

    # Some warm-ups always run, such as the one that creates the graphs' output buffer.
    outcomes = {name: one for name, one in restored.outcomes().items() if not name.startswith("warm-up/")}
    if ran := [name for name, outcome in outcomes.items() if outcome != "restored"]:
        why = restored.stages[0][ran[0]]["message"]
        sys.exit(f"{len(ran)} stages were not restored. The first is {ran[0]}: {why}")
    if evidence["graphs"] == 0:
        sys.exit("the capture saved no graph")
    if restored.answers[1] != normal.answers[1]:
        sys.exit("the two starts gave different tokens or log-probabilities")


if __name__ == "__main__":
    main()
