"""What differs from the capture is a miss, with right results. The program checks those itself."""

import pytest

MODEL = """
import os
import torch
from edited_constants import SHIFT

SLOPE = float(os.environ.get("SLOPE", 1))

class Model(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.bias = torch.nn.Parameter(torch.arange(16.0))

    @torch.no_grad()
    def forward(self, x):
        from edited_later import LATE

        return (x * self.scale * SLOPE + self.bias) * 1.5 + SHIFT + LATE
"""
SOURCES = {
    "edited_model.py": MODEL,
    "edited_constants.py": "SHIFT = 1.5\n",
    "edited_later.py": "LATE = 1.5\n",
    "apart/edited_listed.py": "OFFSET = 1.5\n",
    "apart/edited_unlisted.py": "class Head:\n    def __call__(self, x):\n        return x + 1.5\n",
}

pytestmark = pytest.mark.xdist_group("drift")


def model_folder(folder, edited=None):
    (folder / "apart").mkdir()
    for name, text in SOURCES.items():
        (folder / name).write_text(text.replace("1.5", "2.5") if name.endswith(f"{edited}.py") else text)
    return str(folder)


@pytest.fixture(scope="module")
def captured(program, tmp_path_factory):
    starts = program("drift.py", MODEL_FOLDER=model_folder(tmp_path_factory.mktemp("model")))
    assert "warning" not in starts.capture().log
    return starts


@pytest.fixture(scope="module")
def restore(captured):
    with captured.forking() as start:
        yield start


def expect_miss(start, stage, reason, text):
    names = ["first", "second", "third"]
    before = names.index(stage)
    assert list(start.outcomes().values()) == ["restored"] * before + [reason] + ["earlier_miss"] * (
        2 - before
    )
    assert start.results == [{"restored": [True] * before + [False] * (3 - before)}]
    assert text in start.message(stage)
    assert start.log.count("runs normally") == 1


@pytest.mark.parametrize("variant", ["unrelated", "garbage"])
def test_other_tensors_and_a_moved_source_folder_change_nothing(restore, variant, tmp_path):
    assert restore(variant, MODEL_FOLDER=model_folder(tmp_path)).results == [{"restored": [True] * 3}]


@pytest.mark.parametrize(
    ("variant", "stage", "reason", "text"),
    [
        ("tracked swapped", "second", "name_changed", 'buffer "Tensor#1"'),
        ("untracked swapped", "second", "condition_failed", "tensor left was float32[24]"),
        ("shifted", "second", "condition_failed", "tensor x was float32[16]"),
        ("reshaped", "second", "condition_failed", "is now float32[1, 16]"),
        ("hidden shifted", "second", "condition_failed", "a tensor of 112 bytes"),
        ("hidden shifted by its twin", "second", "condition_failed", "1 at capture, 2 now"),
        ("output kept", "second", "condition_failed", "would overwrite the output"),
        ("attribute", "first", "condition_failed", "Model#0.scale has changed"),
        ("untied", "second", "condition_failed", "tensor tied[0] was float32[24]"),
        ("word", "first", "condition_failed", "Model#0.activation.approximate has changed"),
        ("tuple", "first", "condition_failed", "Model#0.pooling.kernel_size[1] has changed"),
        ("number", "second", "condition_failed", "gain has changed"),
        ("default", "third", "condition_failed", "__defaults__[0] has changed"),
        (
            "no seam",
            "first",
            "config_changed",
            "has no torch.distributed.distributed_c10d._update_default_pg",
        ),
        ("tf32", "first", "condition_failed", "precision was highest at capture, and is now high"),
    ],
)
def test_a_difference_in_tensors_or_settings_is_a_miss(restore, variant, stage, reason, text):
    expect_miss(restore(variant), stage, reason, text)


def test_a_number_that_a_model_takes_from_the_environment_is_checked(restore):
    expect_miss(restore(SLOPE="2"), "first", "condition_failed", "SLOPE has changed")


@pytest.mark.parametrize(
    ("edited", "stage", "reason", "text"),
    [
        ("edited_model", "first", "config_changed", "edited_model"),
        ("edited_constants", "first", "condition_failed", "edited_constants"),
        ("edited_later", "second", "condition_failed", "edited_later"),
        ("edited_listed", "first", "condition_failed", "edited_listed"),
        ("edited_unlisted", "first", "config_changed", "source of Head"),
    ],
)
def test_an_edited_constant_is_a_miss(restore, tmp_path, edited, stage, reason, text):
    start = restore(MODEL_FOLDER=model_folder(tmp_path, edited))
    expect_miss(start, stage, reason, text)


def test_the_arguments_are_config_until_the_program_gives_its_own(captured, restore, program):
    expect_miss(restore(arguments=["--port=1"]), "first", "config_changed", "arguments")
    starts = program("drift.py", **captured.variables)
    starts.capture("configured")
    with starts.forking() as configured:
        assert configured("configured", arguments=["--port=1"]).results == [{"restored": [True] * 3}]
        expect_miss(configured("configured otherwise"), "first", "config_changed", "width")


def test_a_second_recording_matches_the_archive(captured):
    assert "warning" not in captured.verify().log
