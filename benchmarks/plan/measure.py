"""Times the first token with and without the start plan. `scripts/bench plan` runs it."""

import argparse
import contextlib
import dataclasses
import http.client
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
WEIGHT_BYTES = 2_000_000_000
STORAGE_SPEED = 700e6  # bytes a second
OTHER_WORK_SECONDS = 4
PATIENCE_SECONDS = 300

Start = Callable[[], float]  # runs one start, and returns its seconds until the first token


@dataclasses.dataclass
class Row:
    name: str
    seconds: list[float]
    baseline: list[float]
    target: str

    def __str__(self) -> str:
        ratios = [one / other for one, other in zip(self.seconds, self.baseline, strict=True)]
        return (
            f"{self.name}: {statistics.median(self.seconds):.3f} s against "
            f"{statistics.median(self.baseline):.3f} s, ratio {statistics.median(ratios):.3f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}); target {self.target}"
        )


def until_first_line(command: Sequence[str], variables: Mapping[str, str] | None = None) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, **(variables or {})}) as engine:
        line = engine.stdout.readline() if engine.stdout else b""
        seconds = time.perf_counter() - began
    if engine.returncode != 0 or not line:
        sys.exit(f"error: {' '.join(command)} gave no token")
    return seconds


def has_completed(port: int) -> bool:
    # Random weights could choose a byte that is no character, which the server refuses to send.
    request = json.dumps({"prompt": [1], "n_predict": 1, "grammar": 'root ::= "a"'})
    with (
        contextlib.suppress(ConnectionError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server,
    ):
        server.request("POST", "/completion", request)
        answer = server.getresponse()
        if answer.status not in (200, 503):
            sys.exit(f"error: llama-server answered {answer.status}: {answer.read()!r}")
        return answer.status == 200
    return False


def until_completion(command: Sequence[str], port: int) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not has_completed(port):
                if server.poll() is not None or time.perf_counter() - began > PATIENCE_SECONDS:
                    sys.exit(f"error: {' '.join(command)} gave no token")
                time.sleep(0.002)
            return time.perf_counter() - began
        finally:
            server.kill()


def evict(files: Sequence[Path]) -> None:
    """Drops the files from the page cache, apart from the pages that a running process has mapped."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._build: Path = options.build
        self._engines: Path = options.engines
        self._repetitions: int = options.repetitions
        self._scratch = scratch

    def _capture(self, command: Sequence[str], *flags: str) -> list[str]:
        """Returns the command that starts from the new archive."""
        medusa, archive = str(self._build / "bin/medusa"), str(self._scratch / "start.medusa")
        result = subprocess.run(
            [medusa, "capture", "-o", archive, *flags, "--", *command],
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            sys.exit(result.stderr)
        return [medusa, "run", archive, "--", *command]

    def _alternate(self, *starts: Start) -> list[list[float]]:
        """Every second round goes backwards, so that no start always follows the same other."""
        times: list[list[float]] = [[] for _ in starts]
        for number in range(self._repetitions):
            for start, own in list(zip(starts, times, strict=True))[:: -1 if number % 2 else 1]:
                own.append(start())
        return times

    def slow_storage(self) -> list[Row]:
        weights, state = self._scratch / "weights", self._scratch / "device"
        with weights.open("wb") as file:
            file.truncate(WEIGHT_BYTES)
        engine = [sys.executable, str(HERE / "stand_in_engine.py"), str(OTHER_WORK_SECONDS), str(weights)]
        restored = self._capture(engine)

        def start(speed: float, off: str = "") -> float:
            state.write_bytes(bytes(1 << 20))
            storage = {"SLOW_FILE": str(weights), "SLOW_STATE": str(state), "SLOW_SPEED": str(speed)}
            library = str(self._build / "libexec/tests/libbench_slow_storage.so")
            return until_first_line(restored, {**storage, "LD_PRELOAD": library, "MEDUSA_PLAN_OFF": off})

        cached, ahead, plain = self._alternate(
            lambda: start(float("inf")),
            lambda: start(STORAGE_SPEED),
            lambda: start(STORAGE_SPEED, "read-ahead"),
        )
        name = f"A stand-in engine, 2 GB on simulated storage of {STORAGE_SPEED / 1e6:.0f} MB/s"
        return [
            Row(f"{name}, without reading ahead", plain, cached, "over 1.4, or the storage is too fast"),
            Row(f"{name}, with reading ahead", ahead, cached, "at most 1.15"),
        ]

    def _cached_and_not(self, name: str, normal: Start, restored: Start) -> list[Row]:
        os.sync()
        files = [path for path in self._engines.rglob("*") if path.is_file() and not path.is_symlink()]

        def uncached(start: Start) -> Start:
            def evict_and_start() -> float:
                evict(files)
                return start()

            return evict_and_start

        normal()
        warm = self._alternate(restored, normal)
        cold = self._alternate(uncached(restored), uncached(normal))
        return [
            Row(f"{name}, files cached", warm[0], warm[1], "at most 1.03"),
            Row(f"{name}, files not cached", cold[0], cold[1], "under 1"),
        ]

    def llama_cpp(self) -> list[Row]:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        server = [
            str(self._engines / "llama/bin/llama-server"),
            "-m",
            str(self._engines / "models/model.gguf"),
        ]
        server += ["--host", "127.0.0.1", "--port", str(port)]
        restored = self._capture(server, "--ready-url", f"http://127.0.0.1:{port}/health")
        return self._cached_and_not(
            "llama.cpp's server",
            lambda: until_completion(server, port),
            lambda: until_completion(restored, port),
        )

    def ctranslate2(self) -> list[Row]:
        engine = [str(self._engines / "venv/bin/python"), str(HERE / "ctranslate2_engine.py")]
        engine.append(str(self._engines / "models/ctranslate2"))
        restored = self._capture(engine)
        return self._cached_and_not(
            "CTranslate2", lambda: until_first_line(engine), lambda: until_first_line(restored)
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench plan", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--engines", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--only", type=re.compile, default="", help="matches slow_storage, llama_cpp or ctranslate2"
    )
    parser.add_argument("--repetitions", type=int, default=9)
    parser.add_argument("--json", type=Path, help="also write every repetition's times")
    options = parser.parse_args()
    names = [name for name in ("slow_storage", "llama_cpp", "ctranslate2") if options.only.search(name)]
    if options.repetitions < 1 or not names:
        parser.error("--repetitions must be above 0, and --only must match an experiment")
    print("Seconds to the first token on this host: medians, and the median and range of each round's ratio.")
    rows: list[Row] = []
    for name in names:
        with tempfile.TemporaryDirectory(dir=options.build) as scratch:
            found = getattr(Benchmark(options, Path(scratch)), name)()
        print(*found, sep="\n", flush=True)
        rows += found
    if options.json:
        options.json.write_text(json.dumps([dataclasses.asdict(row) for row in rows], indent=2) + "\n")


if __name__ == "__main__":
    main()
