"""How `medusa capture` judges a difference between a normal and a restored start of a PyTorch program."""

import pytest

GRAPHS = ("first", "middle", "last")


@pytest.fixture
def judge(program, tmp_path):
    """Captures a variant. It returns the program, how many starts that took, and a restored start."""

    def run(variant, *, untidy=True):
        counter = tmp_path / "starts"
        starts = program("answers.py", str(counter), MEDUSA_EMULATOR_UNTIDY=str(int(untidy)))
        assert "warning" not in starts.capture(variant).log
        return starts, len(counter.read_text().splitlines()), starts.restore(variant)

    return run


def running(start):
    return {name: how for name, how in start.outcomes().items() if how != "restored"}


def test_an_empty_buffer_that_warm_ups_write_is_harmless_with_answers(judge):
    starts, count, restored = judge("staging")
    assert restored.outcomes() == dict.fromkeys(GRAPHS, "restored")
    assert count == 2
    assert starts.evidence()["repaired_bytes"] == 0
    assert starts.evidence()["graphs_reached_by_answers"] == len(GRAPHS)
    assert restored.results == starts.normal("staging").results


def test_without_answers_that_buffer_is_repaired(judge):
    starts, _, restored = judge("staging, no answers", untidy=False)
    assert restored.outcomes() == dict.fromkeys(GRAPHS, "restored")
    assert (starts.evidence()["repaired_bytes"], starts.evidence()["harmless_bytes"]) == (64 * 4, 0)


def test_a_stage_that_may_read_uninitialised_memory_runs_in_place_of_a_repair(judge):
    starts, _, restored = judge("parameter")
    assert running(restored) == {"middle": "always_runs"}
    assert "held something else in the checking start" in restored.message("middle")
    assert restored.results == starts.normal("parameter").results


def test_a_later_empty_tensor_inherits_nothing_from_a_stage(judge):
    _, count, restored = judge("empty afterwards, no answers", untidy=False)
    assert restored.outcomes() == dict.fromkeys((*GRAPHS, "temporaries"), "restored")
    assert count == 2


@pytest.mark.parametrize(("variant", "name"), [("parameter", "average"), ("buffer", "calls")])
def test_agreeing_answers_do_not_excuse_a_changed_weight(judge, variant, name):
    starts, _, restored = judge(variant, untidy=False)
    assert restored.outcomes() == dict.fromkeys(GRAPHS, "restored")
    assert starts.evidence()["repaired_bytes"] == len(restored.results[0][name]) * 4
    assert set(restored.results[0][name]) == {3.0}  # two warm-ups and a replay

    # What was saved holds only while the warm-ups would read the same.
    other = starts.restore(variant, INCREMENT="5")
    assert running(other)["middle"] == "contents_changed"
    assert set(other.results[0][name]) == {15.0}


def test_the_order_of_atomics_is_noise(judge):
    starts, count, restored = judge("atomics")
    assert restored.outcomes() == dict.fromkeys(GRAPHS, "restored")
    assert count <= 4
    normal = starts.normal("atomics").results[0]["middle"]
    assert restored.results[0]["middle"] != normal
    assert restored.results[0]["middle"] == pytest.approx(normal, abs=1e-4)


def test_a_tuner_that_chooses_differently_in_each_start_raises_no_alarm(judge):
    starts, count, restored = judge("tuner")
    assert restored.outcomes() == dict.fromkeys(("tuning", *GRAPHS), "restored")
    assert count <= 4
    normal = starts.normal("tuner").results[0]["middle"]
    assert restored.results[0]["middle"] != normal
    assert restored.results[0]["middle"] == pytest.approx(normal, abs=1e-4)


def test_an_answer_that_differs_only_in_a_restored_start_makes_its_stage_run(judge):
    starts, _, restored = judge("host")
    # The stages before and after it share its pool, and still restore.
    assert running(restored) == {"middle": "always_runs"}
    assert 'answer "middle"' in restored.message("middle")
    assert restored.results == starts.normal("host").results
