"""A restored stage gives what a captured one gives."""

import os
from pathlib import Path

import pytest


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_every_kind_of_output_restores_without_its_callable(program, allocator):
    starts = program("outputs.py", PYTORCH_ALLOC_CONF=allocator, MEDUSA_EMULATOR_DEVICES="2")
    (normal,) = starts.normal().results
    assert not any(normal["restored"].values())
    assert normal["called"].count("nested") == 3
    assert normal["shown"]["value"] == {"blocks": [300, None], "ratio": 0.5}
    assert normal["shown"]["own pool"] == 1

    captured = starts.capture()
    assert "warning" not in captured.log
    assert [one["shown"] for one in captured.results] == [normal["shown"]] * 2

    start = starts.restore()
    assert set(start.outcomes().values()) == {"restored"}, start.stages
    (restored,) = start.results
    assert restored["called"] == []
    assert all(restored["restored"].values())
    assert restored["shown"] == normal["shown"]
    if allocator.endswith("False"):
        assert restored["freed"] == normal["freed"] > 0


def test_random_contents_in_fresh_memory_make_no_stage_run(program):
    starts = program("outputs.py", MEDUSA_EMULATOR_UNTIDY="1", MEDUSA_EMULATOR_DEVICES="2")
    captured = starts.capture()
    assert len(captured.results) <= 4
    start = starts.restore()
    assert set(start.outcomes().values()) == {"restored"}, start.stages
    assert start.results[0]["shown"] == captured.results[0]["shown"]


@pytest.mark.skipif(
    "MEDUSA_LAST_RELEASE" not in os.environ, reason="`scripts/test release` builds that release"
)
def test_an_archive_of_the_last_release_restores(program):
    release = Path(os.environ["MEDUSA_LAST_RELEASE"])
    # That release could take a number for a pointer into memory at a low address, and then saved no stage.
    quirks = "-known-driver-region,-low-pinned-memory,-low-pools"
    starts = program("outputs.py", MEDUSA_EMULATOR_DEVICES="2", MEDUSA_EMULATOR_QUIRKS=quirks)
    captured = starts.capture(medusa=release / "bin/medusa", PYTHONPATH=str(release / "python"))
    start = starts.restore()
    assert set(start.outcomes().values()) == {"restored"}, start.stages
    assert start.results[0]["called"] == []
    assert start.results[0]["shown"] == captured.results[0]["shown"]


def test_functions_between_pieces_restore_and_share_what_the_originals_shared(program):
    starts = program("breakable.py")
    assert "its result refers to a list that the program also keeps" in starts.capture().log
    start = starts.restore()
    shared = ("shared list", "shared list in a partial", "shared list in a named tuple")
    expected = {
        "helper": 18,
        "method": 16,
        "static method": 6,
        "own list": 20,
        "variable": 24,
    } | dict.fromkeys(shared, 28)
    assert start.results == [{name: [value] * 2 for name, value in expected.items()}]
    assert start.outcomes() == dict.fromkeys(expected, "restored") | dict.fromkeys(shared, "always_runs")
