"""The plugins' skeleton serves a third engine, which adds only its own seams."""

import pytest
from conftest import saved_bytes

pytestmark = pytest.mark.xdist_group("plugin")
RESTORED = {"decode/4": "restored", "decode/2": "restored", "compile-caches": "restored"}


@pytest.fixture(scope="module")
def captured(program, tmp_path_factory):
    starts = program(
        "third_engine.py", API_KEY="hunter2-key", THIRD_CACHE=str(tmp_path_factory.mktemp("cache"))
    )
    starts.capture()
    return starts


@pytest.fixture(scope="module")
def restore(captured):
    with captured.forking() as start:
        yield start


def test_a_new_pod_restores_what_answers_have_proved(captured, restore, tmp_path):
    start = restore(THIRD_CACHE=str(tmp_path))
    assert start.outcomes() == RESTORED
    assert start.results == captured.normal().results
    assert captured.evidence()["graphs_reached_by_answers"] == 2


def test_a_change_to_the_model_is_a_miss(restore):
    assert "model.1.negative_slope has changed" in restore("slope").message("decode/4")


def test_only_a_setting_that_differed_at_capture_may_differ(captured, restore):
    assert captured.evidence()["noisy_values"] == ["setting:third.buffer"]
    assert "third.backend" in restore("backend").message("decode/4")
    assert "third.buffer" in restore("file").message("decode/4")


def test_an_objection_gives_a_normal_start(restore):
    start = restore("lora")
    assert "Third starts normally: Medusa does not support LoRA. Do without" in start.log
    assert (start.stages, start.results) == ([{}], restore().results)


def test_a_secret_reaches_neither_the_archive_nor_the_log(captured, restore):
    assert b"compiled" in saved_bytes(captured.archive)
    assert b"hunter2" not in saved_bytes(captured.archive)
    start = restore(API_KEY="hunter2-other")
    assert "third.api_key" in start.message("decode/4")
    assert "hunter2" not in start.log


def test_verify_accepts_the_archive(captured):
    assert "warning" not in captured.verify().log


def test_stages_that_always_run_hide_neither_their_effects_nor_a_change(program, captured):
    starts = program("third_engine.py", CALIBRATES="1", FIRST_RUNS="1", **captured.variables)
    assert "always runs: its forward pass changes model.1.negative_slope" in starts.capture().log
    with starts.forking() as restore:
        assert restore().outcomes() == RESTORED | {"calibration": "always_runs", "decode/4": "always_runs"}
        assert restore("hook").outcomes()["decode/2"] == "condition_failed"


def test_what_is_untested_restores_only_from_an_archive_that_proves_it(program, captured, restore):
    start = restore("new")
    assert "a slope has not been tested with Medusa, and no archive for this machine proves it" in start.log
    assert (start.stages, start.results) == ([{}], restore().results)
    assert restore("new", MEDUSA_TRY_UNTESTED="1").outcomes() == RESTORED

    starts = program("third_engine.py", VERSION="2.0", **captured.variables)
    starts.capture()
    assert starts.restore().outcomes() == RESTORED
    assert "version 2.1 has not been tested" in starts.restore(VERSION="2.1").log
    starts.archive.write_bytes(b"no archive")
    assert "Third starts normally: the archive is damaged" in starts.restore().log


def test_a_capture_without_all_its_answers_proves_nothing(program, captured):
    starts = program("third_engine.py", VERSION="2.0", MUTE="1", **captured.variables)
    assert "later starts will not restore, because no answers prove version 2.0" in starts.capture().log
    assert starts.restore().stages == [{}]


def test_what_a_pass_stores_is_restored_and_any_other_change_makes_it_run(program):
    starts = program("stateful_engine.py")
    log = starts.capture().log
    start = starts.restore()
    assert start.results == starts.normal().results
    running = {
        "first warm-up": "model.calls",
        "flag": "model.is_set_up",
        "new object's flag": "model.backend.is_set_up",
        "queue": "model.queue",
        "set": "model.seen",
        "host tensor": "model.lengths",
        "removal": "model.log",
        "pointer": "model.handle",
    }
    assert {name: one for name, one in start.outcomes().items() if one != "restored"} == dict.fromkeys(
        (*running, "frozen"), "always_runs"
    )
    for name, path in running.items():
        assert f'"{name}" always runs: its forward pass changes {path}' in log
