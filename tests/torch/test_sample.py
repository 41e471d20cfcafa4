"""The sample decodes the same tokens however it starts."""

import dataclasses
import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
from conftest import MEDUSA, ROOT, evidence_of

SAMPLE = ROOT / "samples/torch"
STAGES = ["cache-length", "decode/4", "decode/2", "decode/1"]
UNTIDY = {"MEDUSA_EMULATOR_UNTIDY": "1"}

pytestmark = pytest.mark.xdist_group("sample")


def start(*arguments, prefix=(), **variables):
    command = [*prefix, sys.executable, SAMPLE / "decode.py", "--json", *arguments]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=900, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "warning" not in done.stderr
    return json.loads(done.stdout) if done.stdout else None


def tokens_of(report):
    return [request["tokens"] for request in report["requests"]]


@pytest.fixture(scope="module")
def sample_modules():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SAMPLE)
        yield


@pytest.fixture(scope="module")
def eager():
    return start("--mode", "eager")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("sample") / "llama.medusa"
    start(prefix=[MEDUSA, "capture", "-o", path, "--"], **UNTIDY)
    return path


@pytest.fixture(scope="module")
def restore(archive):
    return lambda *arguments: start(*arguments, prefix=[MEDUSA, "run", archive, "--strict", "--"], **UNTIDY)


@pytest.fixture(scope="module")
def generate(sample_modules):
    """By transformers alone, on the CPU, with its own cache."""
    from models import open_model
    from options import parse_options

    def run(report, *arguments):
        model = open_model(parse_options(list(arguments)))
        with torch.no_grad():
            model.build()
            model.load_weights()
        module = model.module.cpu()
        prompts = (torch.tensor(request["prompts"]) for request in report["requests"])
        settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return [
            module.generate(one, attention_mask=torch.ones_like(one), **settings)[:, 6:].tolist()
            for one in prompts
        ]

    return run


def test_the_tokens_are_those_of_transformers_and_tell_prompts_apart(eager, generate):
    assert eager["model"].startswith("LlamaForCausalLM of transformers")
    assert tokens_of(eager) == generate(eager)
    rows = [row for batch in tokens_of(eager)[:-1] for row in batch]
    assert len(set(map(tuple, rows))) == len(rows) == 1 + 2 + 4
    assert all(len(set(row)) >= 3 for row in rows)
    # A token that has several successors shows that the cache matters.
    pairs = {pair for row in rows for pair in itertools.pairwise(row)}
    assert len({first for first, _ in pairs}) < len(pairs)


def test_ordinary_graphs_give_the_eager_tokens(eager):
    assert tokens_of(start("--mode", "graphs")) == tokens_of(eager)


def test_every_stage_restores_and_gives_the_eager_tokens(eager, restore):
    restored = restore()
    assert restored["restored"] == dict.fromkeys(STAGES, True)
    assert tokens_of(restored) == tokens_of(eager)


def test_answers_reach_every_graph_and_random_memory_raises_no_alarm(archive):
    evidence = evidence_of(archive)
    assert (evidence["answers"], evidence["graphs_reached_by_answers"], evidence["graphs"]) == (4, 3, 3)
    assert evidence["starts"] <= 3
    assert evidence["repaired_bytes"] == evidence["noisy_answers"] == 0


def test_the_archive_serves_other_weights_that_load_beside_the_stages(eager, restore, generate):
    restored = restore("--seed", "1", "--async-load", "--no-prefills")
    assert restored["restored"] == dict.fromkeys(STAGES, True)
    assert tokens_of(restored) == generate(restored, "--seed", "1") != tokens_of(eager)


def test_the_model_in_plain_pytorch_is_the_same_llama(eager):
    plain = start("--plain", "--batch-sizes", "2")
    assert plain["restored"] == {"cache-length": False, "decode/2": False}
    assert tokens_of(plain)[0] == tokens_of(eager)[1]


def test_the_large_shape_has_the_size_of_the_papers_model(sample_modules):
    import transformers
    from shapes import SHAPES

    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**dataclasses.asdict(SHAPES["qwen1.5-4b"]))
        model = transformers.AutoModelForCausalLM.from_config(config)
    size = sum(weight.nbytes for weight in model.parameters())
    assert size / 2**30 == pytest.approx(7.369, rel=0.002)  # the paper's Table 1


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--batch-sizes", "1,0"], "'0' is not a whole number above 0"),
        (["--max-tokens", "27"], "more than --context"),
        (["--prompt", "Hello"], "the tokenizer of a --model"),
        (["--model", "folder", "--plain"], "cannot go with --model"),
    ],
)
def test_a_bad_option_is_named(sample_modules, capsys, arguments, text):
    from options import parse_options

    with pytest.raises(SystemExit):
        parse_options(arguments)
    assert text in capsys.readouterr().err
