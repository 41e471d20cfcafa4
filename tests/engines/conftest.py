"""Starts a real engine's server normally, under `medusa capture` and under `medusa run`."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MEDUSA = Path(os.environ.get("MEDUSA_BUILD_DIR", ROOT / "build")) / "bin/medusa"
PATIENCE = 1800
VOCABULARY = 256
PODS = int(os.environ.get("MEDUSA_TEST_PODS", 10))
LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
# The last release could take a number for a pointer into memory at a low address, and then saved no graph.
HIGH_ADDRESSES = {"MEDUSA_EMULATOR_QUIRKS": "-known-driver-region,-low-pinned-memory,-low-pools"}
MODELS = {
    "llama": {},
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "head_dim": 64,
        "dtype": "bfloat16",
    },
    "gemma2": {
        "architectures": ["Gemma2ForCausalLM"],
        "model_type": "gemma2",
        "head_dim": 64,
        "dtype": "bfloat16",
    },
}
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_model(folder, seed=0, **changes):
    """A Llama, a Qwen3 or a Gemma2 of two layers with random weights. Its tokens are the words t0 to t255."""
    import numpy
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    width = 128
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "vocab_size": VOCABULARY,
        "dtype": "float16",
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | changes
    random = numpy.random.default_rng(seed)
    matrices = {"model.embed_tokens": VOCABULARY, "lm_head": VOCABULARY}
    if config["model_type"] == "gemma2":  # its output layer is its embedding
        del matrices["lm_head"]
    norms = {"model.norm": width}
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        matrices |= {f"{layer}.self_attn.{name}_proj": width for name in "qkvo"}
        matrices |= {f"{layer}.mlp.{name}_proj": width for name in ("gate", "up", "down")}
        norms |= {f"{layer}.{name}_layernorm": width for name in ("input", "post_attention")}
        if config["model_type"] == "qwen3":
            norms |= {f"{layer}.self_attn.{name}_norm": config["head_dim"] for name in "qk"}
        if config["model_type"] == "gemma2":
            norms |= {f"{layer}.{name}_feedforward_layernorm": width for name in ("pre", "post")}
    tensors = {name: random.normal(0, 1.5 * width**-0.5, (rows, width)) for name, rows in matrices.items()}
    tensors |= {name: random.uniform(0.5, 1.5, size) for name, size in norms.items()}
    tensors = {f"{name}.weight": one for name, one in tensors.items()}

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    halves = {name: one.astype(numpy.float16) for name, one in tensors.items()}
    save_file(halves, folder / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, unk_token="t2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "t0", "eos_token": "t1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return folder


def saved_bytes(archive):
    """All of the archive's chunks, decompressed."""
    data = archive.read_bytes()
    frames = data[64 : -32 * int.from_bytes(data[12:16], "little")]
    return subprocess.check_output([Path(sys.prefix, "bin/zstd"), "-dc"], input=frames)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def pod(number, folder):
    """The variables of a new Kubernetes pod, with an empty HOME and its own host name and GPU number."""
    for name in ("home", "tmp"):
        (folder / name).mkdir()
    return {
        "HOME": folder / "home",
        "TORCHINDUCTOR_CACHE_DIR": folder / "tmp",
        "HOSTNAME": f"llm-6d4cf56db6-x{number}k2p",
        "MEDUSA_EMULATOR_DEVICES": 8,
        "CUDA_VISIBLE_DEVICES": (number + 1) % 8,
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_PORT": f"tcp://127.0.0.1:{6443 + number}",
        "POD_NAME": f"llm-6d4cf56db6-x{number}k2p",
    } | {
        f"{service}_{name}": value
        for service in ("VLLM", "SGLANG", f"VLLM_CANARY_{number}")
        for name, value in {
            "SERVICE_HOST": "127.0.0.1",
            "SERVICE_PORT": 8000 + number,
            "SERVICE_PORT_HTTP": 8000 + number,
            f"PORT_{8000 + number}_TCP": f"tcp://127.0.0.1:{8000 + number}",
            f"PORT_{8000 + number}_TCP_PROTO": "tcp",
        }.items()
    }


def medusa_metrics(page):
    """Medusa's samples by short names, such as "restored" and "miss:driver_changed"."""
    found = re.findall(r'^medusa_start_(\w+)(?:\{\w+="(\w+)"\})? (\S+)$', page, re.MULTILINE)
    return {f"{name}:{label}".rstrip(":"): float(value) for name, label, value in found}


@dataclass
class Start:
    log: str
    status: int | None = None  # of a command that ended by itself
    answers: object = None  # what the test's `ask` returned
    stages: tuple = ()  # from the report, for each rank: a stage's name gives its entry
    declined: tuple = ()  # from the report, for each rank: why the plugin declined, or None
    metrics_page: str = ""  # empty if the server has no metrics

    def assert_metrics(self, *reasons):
        """The metrics give these reasons for not restoring, and agree with the report."""
        found = medusa_metrics(self.metrics_page)
        assert {name for name in found if name.startswith("miss:")} == {f"miss:{one}" for one in reasons}, (
            found
        )
        assert found["restored"] == (not reasons)
        outcomes = [stage["outcome"] for stage in self.stages[0].values()]
        for outcome in ("restored", "always_runs", "miss"):
            assert found[f"stages:{outcome}"] == outcomes.count(outcome)
        phases = {name.partition(":")[2]: one for name, one in found.items() if name.startswith("phase_")}
        if outcomes:
            assert phases.keys() == {"launch", "weights", "stages", "rest"}
            assert min(phases["launch"], phases["weights"], phases["stages"]) > 0
        assert 0 < found["seconds"] <= sum(phases.values()) + 0.01
        assert phases["rest"] <= max(found["seconds"] - phases.get("launch", 0), 0) + 0.01

    def outcomes(self, rank=0):
        return {name: stage["reason"] or stage["outcome"] for name, stage in self.stages[rank].items()}

    def lines(self, text=""):
        """Medusa's own, without the prefix that the engine gives them."""
        own = (line.partition("medusa: ")[2] for line in self.log.splitlines() if "medusa: " in line)
        return [line for line in own if text in line]


class Client:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {"Content-Type": "application/json"}

    def get(self, path):
        with _opener.open(self.url + path, timeout=PATIENCE) as response:
            return response.read().decode()

    def post(self, path, **body):
        return json.loads(self.send(path, **body))

    def send(self, path, **body):
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), self.headers)
        with _opener.open(request, timeout=PATIENCE) as response:
            return response.read()

    def complete(self, prompt, **options):
        """Each choice's tokens and their log-probabilities."""
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 1, "ignore_eos": True}
        choices = self.post("/v1/completions", **(body | options))["choices"]
        return [(one["logprobs"]["tokens"], one["logprobs"]["token_logprobs"]) for one in choices]


class Server:
    """`command` is given --host and a new --port at each start. `ask` takes a `Client`.

    Each start takes more arguments and variables. Its log is left in `folder`. In Medusa's own arguments,
    {port} stands for the port.
    """

    def __init__(self, folder, command, ask, ready_path="/health", **variables):
        self.folder, self.command, self.ask, self.ready_path = folder, command, ask, ready_path
        self.variables = variables
        self.archive = folder / "test.medusa"
        self.report = folder / "report.json"

    @contextlib.contextmanager
    def _process(self, kind, prefix, arguments, variables):
        port = free_port()
        if "HOSTNAME" in variables:
            named = 'hostname "$HOSTNAME" && exec "$@"'
            prefix = ["unshare", "--user", "--map-root-user", "--uts", "sh", "-c", named, "sh", *prefix]
        self.report.unlink(missing_ok=True)
        self.log = self.folder / f"{len(list(self.folder.glob('*.log')))}-{kind}.log"
        prefix = [str(part).replace("{port}", str(port)) for part in prefix]
        command = [*prefix, *self.command, *arguments, "--host", "127.0.0.1", "--port", port]
        environment = os.environ | LOCAL | self.variables | variables
        with self.log.open("w") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                env={name: str(value) for name, value in environment.items() if value is not None},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process, Client(port)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _text(self):
        return self.log.read_text(errors="replace")

    def _serve(self, kind, prefix, arguments, variables):
        with self._process(kind, prefix, arguments, variables) as (process, client):
            deadline = time.monotonic() + PATIENCE
            while True:
                assert process.poll() is None and time.monotonic() < deadline, self._text()[-8000:]
                with contextlib.suppress(OSError):
                    client.get(self.ready_path)
                    break
                time.sleep(0.5)
            answers = self.ask(client)
            page = ""
            with contextlib.suppress(urllib.error.HTTPError):
                page = client.get("/metrics")
        ranks = json.loads(self.report.read_text())["ranks"] if self.report.exists() else []
        ranks.sort(key=lambda rank: rank["rank"])
        stages = tuple({one["name"]: one for one in rank["stages"]} for rank in ranks)
        declined = tuple(rank.get("declined") for rank in ranks)
        return Start(self._text(), answers=answers, stages=stages, declined=declined, metrics_page=page)

    def until_exit(self, medusa_arguments, *arguments, medusa=MEDUSA, **variables):
        prefix = [medusa, *medusa_arguments, "--"]
        with self._process(medusa_arguments[0], prefix, arguments, variables) as (process, _):
            status = process.wait(2 * PATIENCE)
        return Start(self._text(), status)

    def normal(self, *arguments, **variables):
        return self._serve("normal", [], arguments, variables)

    def capture(self, *arguments, options=(), **variables):
        start = self.until_exit(["capture", "-o", self.archive, *options], *arguments, **variables)
        assert start.status == 0, start.log[-8000:]
        return start

    def inspect(self):
        return subprocess.check_output([MEDUSA, "inspect", self.archive, "--json"], text=True)

    def restore(self, *arguments, **variables):
        prefix = [MEDUSA, "run", self.archive, "--report", self.report, "--"]
        return self._serve("restore", prefix, arguments, variables)


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    return lambda **options: write_model(tmp_path_factory.mktemp("model"), **options)


@pytest.fixture(scope="session")
def make_server(tmp_path_factory):
    return lambda *arguments, **options: Server(tmp_path_factory.mktemp("server"), *arguments, **options)
