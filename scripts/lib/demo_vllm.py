"""The three steps of scripts/demo-vllm: a capture, a normal start, and a restored start with an empty HOME.

It runs in vLLM's environment. It fails unless the graphs were restored and both starts gave the same answer.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

MODEL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
# Each of these would lead a start to caches outside its HOME.
CACHE_VARIABLES = ("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TRITON_HOME", "TRITON_CACHE_DIR")
# vLLM's usual graphs and lengths would take the CPU hours.
EMULATED_SIZES = {
    "prefill_cudagraph_capture_token_sizes": [4],
    "decode_cudagraph_capture_request_sizes": [1, 2],
}
EMULATED_OPTIONS = [
    *("--max-model-len", "128", "--max-num-batched-tokens", "16", "--max-num-seqs", "2"),
    *("--compilation-config", json.dumps(EMULATED_SIZES)),
]
PATIENCE_SECONDS = 3600
ANSWER_TOKENS = 16
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Start(NamedTuple):
    ready_seconds: float
    answer_seconds: float
    text: str
    tokens: list[tuple[str, float]]  # each with its log-probability


def say(text: str) -> None:
    print(f"== {text}", file=sys.stderr, flush=True)


def fetch(model: str) -> dict[str, str]:
    """Downloads the model, and returns the variables with which a start finds it from any HOME."""
    if os.path.isdir(model):
        return {}
    from huggingface_hub import constants, snapshot_download

    say(f"Fetching {model}")
    try:
        snapshot_download(model, allow_patterns=MODEL_FILES, ignore_patterns=["*/*"])
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot fetch {model}; --model also takes a folder: {error}")
    # The download is done, so no start's time includes asking the hub for news.
    return {"HF_HOME": constants.HF_HOME, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}


def emulator_variables() -> dict[str, str]:
    import on_emulator

    variables = {"MEDUSA_EMULATOR_MEMORY": os.environ.get("MEDUSA_EMULATOR_MEMORY", "2G")}
    return {**on_emulator.VARIABLES, **variables, "GLOO_SOCKET_IFNAME": "lo"}


class Server:
    """Starts one command line of `vllm serve`, each time on a free port of the loopback address."""

    def __init__(self, folder: Path, arguments: list[str], variables: dict[str, str]) -> None:
        self._folder = folder
        self._command = [f"{sys.prefix}/bin/vllm", "serve", *arguments, "--host", "127.0.0.1"]
        self._variables = {name: text for name, text in os.environ.items() if name not in CACHE_VARIABLES}
        # FlashInfer looks for ninja on the path, as in an activated environment.
        self._variables |= variables | {"PATH": f"{sys.prefix}/bin:{os.environ.get('PATH', os.defpath)}"}

    @contextlib.contextmanager
    def _process(self, name: str, prefix: list[str], home: Path) -> Iterator[tuple[Any, str]]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        home.mkdir(exist_ok=True)
        self._log = self._folder / f"{name}.log"
        with self._log.open("w") as log:
            process = subprocess.Popen(
                [*prefix, *self._command, "--port", str(port)],
                env=self._variables | {"HOME": str(home), "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _failure(self, what: str) -> SystemExit:
        last = "\n".join(self._log.read_text(errors="replace").splitlines()[-30:])
        return SystemExit(f"{last}\nerror: {what}; all its output is in {self._log}")

    def capture(self, prefix: list[str], home: Path) -> None:
        """Shows Medusa's own lines as they come, and leaves vLLM's in the log."""
        with self._process("capture", prefix, home) as (process, _), self._log.open(errors="replace") as log:
            is_running = True
            while is_running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                is_running = process.returncode is None
                sys.stderr.writelines(line for line in log.readlines() if line.startswith("medusa: "))
            if process.returncode != 0:
                raise self._failure("the capture failed")

    def ask(self, name: str, prefix: list[str], home: Path, prompt: str) -> Start:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": ANSWER_TOKENS,
            "temperature": 0,
            "logprobs": True,
        }
        began = time.monotonic()
        with self._process(name, prefix, home) as (process, url):
            while True:
                if process.poll() is not None or time.monotonic() - began > PATIENCE_SECONDS:
                    raise self._failure(f"the {name} start did not become ready")
                with contextlib.suppress(OSError), OPENER.open(f"{url}/health", timeout=10):
                    break
                time.sleep(0.1)
            ready = time.monotonic()
            request = urllib.request.Request(
                f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            try:
                with OPENER.open(request, timeout=PATIENCE_SECONDS) as response:
                    choice = json.load(response)["choices"][0]
            except OSError as error:
                detail = error.read().decode(errors="replace") if hasattr(error, "read") else ""
                raise self._failure(f"the {name} start did not answer: {error} {detail}") from None
            tokens = [(one["token"], one["logprob"]) for one in choice["logprobs"]["content"]]
            return Start(ready - began, time.monotonic() - ready, choice["message"]["content"], tokens)


def restored_graphs(report: Path) -> int:
    """Counts those of all ranks. It fails if a stage that captures graphs was not restored."""
    ranks = json.loads(report.read_text(encoding="utf-8"))["ranks"] if report.exists() else []
    stages = [
        one for rank in ranks for one in rank["stages"] if one["name"].startswith(("full/", "piecewise/"))
    ]
    if others := sorted({one["name"] for one in stages if one["outcome"] != "restored"}):
        sys.exit(f"error: these graphs were captured again, and not restored: {', '.join(others)}")
    count: int = sum(one["graphs"] for one in stages)
    if count == 0:
        sys.exit("error: no graph was restored")
    return count


def show(normal: Start, restored: Start, is_emulated: bool) -> None:
    if is_emulated:
        print("\nEmulated on the CPU, with few and small graphs: these times say nothing about a GPU.\n")
    else:
        print("\nMeasured on this machine's GPU.\n")
    print(
        f"{'':16}{'normal start,':>16}{'restored start,':>19}\n{'':16}{'warm caches':>16}{'empty HOME':>19}"
    )
    print(f"{'ready after':16}{normal.ready_seconds:>14.1f} s{restored.ready_seconds:>17.1f} s")
    print(f"{'the answer took':16}{normal.answer_seconds:>14.1f} s{restored.answer_seconds:>17.1f} s")
    print(f"\nnormal:   {normal.text}\nrestored: {restored.text}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--medusa", "--folder", "--model", "--prompt"):
        parser.add_argument(name, required=True)
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("vllm_options", nargs="*")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that vLLM is stopped too

    variables = fetch(options.model) | (emulator_variables() if options.emulate else {})
    arguments = [options.model, *(EMULATED_OPTIONS if options.emulate else ()), *options.vllm_options]
    folder = Path(options.folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    archive, report = folder / "vllm.medusa", folder / "report.json"
    server = Server(folder, arguments, variables)

    say(f"Capturing `vllm serve {options.model}` into {archive}")
    capture = [options.medusa, "capture", "-o", str(archive), "--timeout", str(PATIENCE_SECONDS), "--"]
    server.capture(capture, folder / "home")
    say("A normal start, with the caches that the capture filled")
    normal = server.ask("normal", [], folder / "home", options.prompt)
    say("A restored start, with an empty HOME")
    run = [options.medusa, "run", str(archive), "--strict", "--report", str(report), "--"]
    restored = server.ask("restored", run, folder / "empty-home", options.prompt)

    show(normal, restored, options.emulate)
    graphs = restored_graphs(report)
    if not normal.tokens or normal.tokens != restored.tokens:
        sys.exit("error: the two starts gave different tokens or log-probabilities")
    print(f"{graphs} graphs were restored. Both starts gave the same {len(normal.tokens)} tokens, ", end="")
    print("with the same log-probabilities.")


if __name__ == "__main__":
    main()
