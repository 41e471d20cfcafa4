"""Stock SGLang on the emulator: the same tokens from a normal start and a restored one."""

import itertools
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import conftest
import pytest

sglang = pytest.importorskip("sglang")

from sglang.srt.environ import third_party_cache_defaults  # noqa: E402

PREFIX = Path(sys.prefix)
# PyTorch's TCP store would listen on every interface. A file store needs a new file at each start.
NEW_STORE = ["sh", "-c", 'SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE="file://$PWD/store.$$" exec "$@"', "sh"]
LAUNCH_SERVER = [sys.executable, "-m", "sglang.launch_server"]
SERVE = [PREFIX / "bin/sglang", "serve"]
SETTINGS = [
    *("--sampling-backend", "pytorch", "--grammar-backend", "none"),
    *("--cuda-graph-bs-decode", "2", "5", "6", "8", "--cuda-graph-bs-prefill", "16", "--nccl-port", "1"),
    *("--max-running-requests", "8", "--mem-fraction-static", "0.3", "--max-total-tokens", "1024"),
]
SEED = ("--random-seed", "7")  # captures go without, and so draw their own
MODELS = {one.stem for one in (Path(sglang.__file__).parent / "srt/models").glob("*.py")}
# Importing SGLang has set most of these in this process. A server that inherited them would ignore its HOME.
CACHE_VARIABLES = ("SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", *third_party_cache_defaults())
BENCH = dict.fromkeys(CACHE_VARIABLES) | {
    "PATH": f"{PREFIX}/bin:{os.environ['PATH']}",
    "CUDA_HOME": PREFIX / "toolkit",
    "HOME": PREFIX / "home",  # keeps the compile caches from one run of the tests to the next
    "MEDUSA_EMULATOR_UNTIDY": 1,
    # The emulator runs the PTX, so the machine code need not be optimized.
    "NVCC_APPEND_FLAGS": "-gencode=arch=compute_120f,code=compute_120f -Xptxas=-O0",
    "OMP_NUM_THREADS": 1,
    "SGLANG_DISABLED_MODEL_ARCHS": ",".join(MODELS - {"llama", "qwen3"}),
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": 0,
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_LOG_DECODE_GRAPH_KEY": 1,
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": 1,
    "TRITON_LIBCUDA_PATH": PREFIX / "lib",
    "TRITON_PTXAS_BLACKWELL_PATH": PREFIX / "bin/ptxas",
}
ALL_RESTORED = {
    "kv-cache": "restored",
    "warm-up/prefill": "always_runs",
    "prefill/16": "restored",
    "warm-up/decode": "always_runs",
    **{f"decode/{size}": "restored" for size in (8, 6, 5, 2)},
    "compile-caches": "restored",
}
AT_LAST_RELEASE = {
    "kv-cache": "restored",
    "prefill": "always_runs",
    "decode/8": "always_runs",
    **{f"decode/{size}": "restored" for size in (6, 5, 2)},
    "compile-caches": "restored",
}


def ask_greedily(client):
    """Each size of decode graph, a padded one, and a prefill with and without a graph."""
    short = [[first, first + 50] for first in range(10, 30)]
    batches = [short[:2], short[2:7], short[7:13], short[13:], [list(range(100, 130))]]
    return list(map(client.complete, batches))


def ask(client):
    return [*ask_greedily(client), client.complete([[90, 91]], temperature=1)]


def replayed_sizes(start):
    return {int(size) for size in re.findall(r"Decode graph replay: .*key_size=(\d+)", start.log)}


@pytest.fixture(scope="module")
def model(make_model):
    return make_model()


@pytest.fixture(scope="module")
def serve(make_server, model):
    def make(entry, *arguments, **variables):
        command = [*NEW_STORE, *entry, "--model-path", model, *SETTINGS, *arguments]
        return make_server(command, ask, **(BENCH | variables))

    return make


# Each start, each run of ptxas and each probe adds a line to a journal. A start that is given the caches'
# variables says how many files their folders hold, and its nvcc fails.
WATCHED_START = """#!/bin/sh
if [ -z "$SGLANG_CACHE_DIR" ]; then echo start >>{folder}/journal; exec "$@"; fi
files=$(find "${{SGLANG_CACHE_DIR:?}}" "${{SGLANG_JIT_CACHE_DIR:?}}" "${{TRITON_CACHE_DIR:?}}" \\
  "${{TORCHINDUCTOR_CACHE_DIR:?}}" -type f | wc -l)
echo "start with $files files" >>{folder}/journal
NVCC_APPEND_FLAGS=--fail-if-it-compiles exec "$@"
"""
WATCHED_PTXAS = """#!/bin/sh
[ "$1" = --version ] || echo ptxas >>{folder}/journal
exec {prefix}/bin/ptxas "$@"
"""
PROBE = """#!{python}
import sys
sys.path.insert(0, "{tests}")
from conftest import Client
with open("{folder}/journal", "a") as journal:
    print("probe", file=journal)
print(Client(sys.argv[1]).complete([[10, 60]]))
"""


class Watch:
    """Sees from outside the engine which starts there were, and which of them compiled."""

    def __init__(self, folder):
        self._journal = folder / "journal"
        names = {"folder": folder, "prefix": PREFIX, "python": sys.executable, "tests": Path(__file__).parent}
        for name, source in (("start", WATCHED_START), ("ptxas", WATCHED_PTXAS), ("probe", PROBE)):
            (folder / name).write_text(source.format(**names))
            (folder / name).chmod(0o755)
        self.start, self.ptxas, self.probe = folder / "start", folder / "ptxas", folder / "probe"

    def take(self):
        """Returns the lines since the last call. Only a start's first ptxas counts, and none for a probe."""
        lines = self._journal.read_text().splitlines()
        self._journal.write_text("")
        pairs = itertools.pairwise(["", *lines])
        return [line for before, line in pairs if line != "ptxas" or before.startswith("start")]


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    return Watch(tmp_path_factory.mktemp("watch"))


@pytest.fixture(scope="module")
def server(serve, watch, tmp_path_factory):
    """It is captured from empty caches."""
    home = tmp_path_factory.mktemp("home")
    one_rank = serve([watch.start, *SERVE], HOME=home, TRITON_PTXAS_BLACKWELL_PATH=watch.ptxas)
    probe = shlex.quote(str(watch.probe)) + " {port}"
    one_rank.captured = one_rank.capture(options=["--probe", probe])
    one_rank.journal = watch.take()
    return one_rank


@pytest.fixture(scope="module")
def normal(server):
    start = server.normal(*SEED)
    assert start.lines() == []
    assert len({token for choices in start.answers for tokens, _ in choices for token in tokens}) > 20
    return start


def assert_answers_reached_every_graph(server, ranks):
    evidence = json.loads(server.inspect())["evidence"]
    assert evidence["graphs_reached_by_answers"] == evidence["graphs"] == 7 * ranks  # prefill has 3 segments
    assert evidence["answers"] >= 6 * ranks  # four for decode graphs, one for prefill's, and an eager one
    assert evidence["memory_bytes"] > 500_000  # the weights alone
    assert evidence["starts"] <= 3
    assert server.captured.lines("warning") == server.captured.lines("could not run a batch") == []
    return evidence


def test_answers_reach_every_graph(server):
    assert assert_answers_reached_every_graph(server, ranks=1)["probe_bytes"] > 0


def test_a_cold_capture_records_a_warm_start_and_checks_it_as_a_pod(server):
    without_probes = [line for line in server.journal if line != "probe"]
    assert without_probes == ["start", "ptxas", "start", "start with 0 files"]
    assert server.journal[-4:] == ["start", "probe", "start with 0 files", "probe"]


def test_a_new_pod_restores_without_compiling(server, normal, model, watch, tmp_path):
    """Its home is empty, its model is in another folder, and its port is another."""
    (tmp_path / "home").mkdir()
    moved = shutil.copytree(model, tmp_path / "moved")
    watch.take()

    def ask_once_ready(client):
        assert watch.take() == ["start"]
        return ask(client)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "ask", ask_once_ready)
        start = server.restore(
            *SEED, "--model-path", moved, HOME=tmp_path / "home", NVCC_APPEND_FLAGS="--fail-if-it-compiles"
        )
    assert start.outcomes() == ALL_RESTORED
    assert replayed_sizes(start) == {2, 5, 6, 8}
    assert start.answers == normal.answers
    assert len(start.lines("SGLang's time to first token")) == 1


@pytest.mark.parametrize("number", range(conftest.PODS))
def test_each_pod_restores(server, normal, number, tmp_path):
    variables = conftest.pod(number, tmp_path)
    start = server.restore(*SEED, *["--enable-metrics"] * (number % 2), **variables)
    if number % 2:
        start.assert_metrics()
    assert start.outcomes() == ALL_RESTORED
    assert start.answers == normal.answers


def test_the_capture_prints_no_traceback_and_verify_accepts_its_archive(server):
    assert "Traceback" not in server.captured.log
    start = server.until_exit(["verify", server.archive])
    assert start.status == 0, start.log[-8000:]


def test_a_warm_capture_records_once(server, watch, tmp_path):
    watch.take()
    captured = server.until_exit(["capture", "-o", tmp_path / "warm.medusa"])
    assert captured.status == 0, captured.log[-8000:]
    assert watch.take() == ["start", "start with 0 files"]


@pytest.mark.skipif(
    "MEDUSA_LAST_RELEASE" not in os.environ, reason="scripts/test release builds that release"
)
def test_an_archive_of_the_last_release_restores(serve, server, normal):
    """It keeps its home, because that release did not carry Triton's helper library."""
    release = Path(os.environ["MEDUSA_LAST_RELEASE"])
    old = serve(SERVE, HOME=server.variables["HOME"], **conftest.HIGH_ADDRESSES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conftest, "MEDUSA", release / "bin/medusa")
        old.capture(options=["--no-check"], PYTHONPATH=release / "python")
    start = old.restore(*SEED)
    assert start.outcomes() == AT_LAST_RELEASE
    assert start.answers == normal.answers


def test_other_weights_start_normally(server, normal, make_model):
    start = server.restore(*SEED, "--model-path", make_model(seed=1), "--enable-metrics")
    assert "restored" not in start.outcomes().values()
    start.assert_metrics("config_changed")
    assert len(start.lines("weights")) == 1
    assert start.answers != normal.answers


def test_a_feature_that_answers_cannot_prove_starts_normally(server, normal):
    start = server.restore(*SEED, "--enable-custom-logit-processor", "--enable-metrics")
    start.assert_metrics("untested")
    assert (
        len(start.lines("SGLang starts normally: --enable-custom-logit-processor has not been tested")) == 1
    )
    assert not any(start.stages)
    assert start.answers == normal.answers


# The custom all-reduce then pushes batches of up to 4, and pulls larger ones through its table of pointers.
CUSTOM = {"MEDUSA_EMULATOR_NVLINK": 1, "SGLANG_FORCE_CUSTOM_ALL_REDUCE_V2_PUSH_SIZE_KB": 1}


MISS_ON_ONE_RANK = """
from medusa_cuda import api

def stage_begin(name, begin=api.stage_begin):
    import torch
    if name == "decode/5" and torch.distributed.get_rank() == 1:
        api.fail_condition("the test says so")
    return begin(name)

api.stage_begin = stage_begin
"""
UNREADABLE_ON_ONE_RANK = """
from medusa_cuda.engines import identity

def weights(files, digest=identity.weights):
    import torch
    if torch.distributed.get_rank() == 1:
        raise OSError("the test says so")
    return digest(files)

identity.weights = weights
"""


def sitecustomize(folder, source):
    (folder / "sitecustomize.py").write_text(source)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


# A pass of six tokens makes a factor that every later pass uses. No archive can hold the lock beside it.
LEAVES_STATE = """
import sys, threading

def leave_state(event, arguments):
    llama = sys.modules.get("sglang.srt.models.llama")
    if event != "import" or not hasattr(llama, "EntryClass") or hasattr(llama.LlamaMLP, "left"):
        return

    def forward(self, x, *more, original=llama.LlamaMLP.forward, **named):
        if len(x) == 6 and self.left is None:
            self.left = threading.Lock(), 1.5
        return original(self, x * self.left[1] if self.left else x, *more, **named)

    llama.LlamaMLP.left, llama.LlamaMLP.forward = None, forward

sys.addaudithook(leave_state)
"""


def test_a_pass_that_leaves_state_always_runs_and_the_others_restore(serve, server, normal, tmp_path):
    odd = serve(SERVE, HOME=server.variables["HOME"], PYTHONPATH=sitecustomize(tmp_path, LEAVES_STATE))
    assert len(odd.capture().lines('stage "decode/6" always runs')) == 1
    start = odd.restore(*SEED)
    assert start.outcomes() == ALL_RESTORED | {"decode/6": "always_runs"}
    assert start.answers == odd.normal(*SEED).answers != normal.answers


@pytest.fixture(scope="module", params=["custom", "nccl"])
def two_ranks(request, serve, make_model):
    is_custom = request.param == "custom"
    # With these limits, the answers' batches need pages of the KV cache and several prefill passes.
    arguments, variables = ["--page-size", "4", "--chunked-prefill-size", "32"], CUSTOM
    if not is_custom:  # with another model and type as well, to save starts
        qwen = make_model(**conftest.MODELS["qwen3"] | {"dtype": "float16"})
        arguments, variables = (
            ["--disable-custom-all-reduce", "--model-path", qwen, "--dtype", "bfloat16"],
            {},
        )
    server = serve(LAUNCH_SERVER, "--tp-size", "2", *arguments, MEDUSA_EMULATOR_DEVICES=2, **variables)
    server.captured = server.capture()
    normal = server.normal(*SEED)
    assert ("custom_all_reduce_v2: slot = 1024 B" in normal.log) == is_custom
    return server, normal


def test_two_ranks_restore(two_ranks):
    server, normal = two_ranks
    start = server.restore(*SEED)
    assert [start.outcomes(rank) for rank in (0, 1)] == [ALL_RESTORED] * 2
    assert re.search(r'"setting communicators": ', server.inspect())
    assert replayed_sizes(start) == {2, 5, 6, 8}
    assert start.answers == normal.answers
    assert_answers_reached_every_graph(server, ranks=2)


def test_two_ranks_capture_the_rest_after_a_miss_on_one(two_ranks, tmp_path):
    server, normal = two_ranks
    start = server.restore(*SEED, PYTHONPATH=sitecustomize(tmp_path, MISS_ON_ONE_RANK))
    for stages in start.stages:
        assert [stages[f"decode/{size}"]["outcome"] for size in (6, 5, 2)] == ["restored", "miss", "miss"]
    assert len(start.stages) == 2
    assert start.answers == normal.answers


def test_two_ranks_start_normally_together(two_ranks, tmp_path):
    """This is decided once the model has loaded, and only one rank finds the cause."""
    server, normal = two_ranks
    start = server.restore(*SEED, PYTHONPATH=sitecustomize(tmp_path, UNREADABLE_ON_ONE_RANK))
    assert start.lines("SGLang starts normally") == [
        "SGLang starts normally: the weights cannot be identified: the test says so. "
        "Load the model from a folder of weight files that this user can read."
    ]
    assert not any(start.stages)
    assert start.answers == normal.answers
