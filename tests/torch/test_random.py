"""Restored graphs draw the random numbers that a normal start's graphs draw."""

import os

import pytest

pytestmark = pytest.mark.xdist_group("random")
STAGES = ["default", "no warm-up", "own", "own again", "plain", "several", "walks", "hidden"]


@pytest.fixture(scope="module")
def captured(program):
    starts = program("random_graphs.py")
    assert "warning" not in starts.capture().log
    return starts


@pytest.fixture(scope="module")
def restore(captured):
    with captured.forking() as start:
        yield start


def not_restored(start):
    assert list(start.outcomes()) == STAGES
    return {name: how for name, how in start.outcomes().items() if how != "restored"}


def test_the_sequence_is_that_of_a_normal_start(captured, restore):
    start, normal = restore(), captured.normal()
    assert not_restored(start) == {"hidden": "always_runs"}
    assert "a generator that the stage could not reach" in start.message("hidden")
    assert start.results == normal.results
    first, second = [one[1] for one in normal.results[0]["shown"] if one[0] == "default"][:2]
    assert first != second


def test_another_seed_misses_only_where_warm_ups_left_random_numbers(captured, restore):
    start = restore("other seed")
    assert not_restored(start) == {"walks": "condition_failed", "hidden": "earlier_miss"}
    assert "the generator is not as it was at capture" in start.message("walks")
    assert start.results == captured.normal("other seed").results


def test_another_number_of_warm_ups_is_a_miss(restore):
    assert "had 2 warm-ups at capture" in restore("more warm-ups").message("default")


def test_graphs_that_cannot_be_built_draw_the_same(captured):
    if "MEDUSA_EMULATOR_COMPUTE_CAPABILITY" not in os.environ:
        pytest.skip("only the emulator can be made to refuse a graph")
    start = captured.restore("none captured", MEDUSA_EMULATOR_MISBEHAVE="no-memory")
    assert set(start.outcomes().values()) == {"restored"}
    assert "one by one" in start.log
    assert start.results == captured.normal("none captured").results


def test_a_generator_may_have_its_seed_from_an_earlier_graph(program):
    starts = program("random_graphs.py", PYTORCH_ALLOC_CONF="expandable_segments:True")
    assert "warning" not in starts.capture("graph before").log
    start = starts.restore("graph before")
    assert not_restored(start) == {"hidden": "always_runs"}
    assert start.results == starts.normal("graph before").results


def test_with_no_fixed_seed_no_start_gets_the_numbers_that_warm_ups_left_at_capture(captured, restore):
    assert not_restored(restore("unseeded")) == {"walks": "condition_failed", "hidden": "earlier_miss"}


def test_what_random_numbers_depend_on_is_a_condition(program):
    starts = program("random_leftovers.py")
    starts.capture()
    with starts.forking() as restore:
        assert restore().outcomes() == {"seeds": "always_runs", "chosen": "restored", "leaves": "restored"}
        assert "the generator is not as it was at capture" in restore("other seed").message("leaves")
        own = restore("own")
    assert own.outcomes()["chosen"] == "condition_failed"
    assert own.results == starts.normal("own").results
