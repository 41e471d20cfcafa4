"""A restore notices any host value that a stage could have read. The program checks its own results."""

import pytest
from conftest import TRITON_TOOLS, saved_bytes

LAYERS = """
import os

FACTOR = float(os.environ.get("FACTOR", 1))

def scale(y):
    return y * FACTOR * 1.5
"""

pytestmark = pytest.mark.xdist_group("notice")


def packages(folder, source=LAYERS):
    (folder / "site-packages").mkdir()
    (folder / "site-packages/installed_layers.py").write_text(source)
    return str(folder / "site-packages")


@pytest.fixture(scope="module")
def captured(program, tmp_path_factory):
    starts = program("notice.py", PACKAGES=packages(tmp_path_factory.mktemp("packages")))
    log = starts.capture().log
    assert "warning" not in log
    assert "hunter2" not in log
    assert "noise: model.lots[0] differs from start to start" in log
    assert starts.evidence()["noisy_values"] == [
        "model.lots[0]",
        "model.unusual.by_chance (its keys)",
        "model.unusual.shuffled (its order)",
    ]
    return starts


@pytest.fixture(scope="module")
def restore(captured):
    with captured.forking("torch._dynamo", "triton") as start:
        yield start


def test_what_differs_by_nature_causes_no_miss(restore, tmp_path):
    start = restore("elsewhere", PACKAGES=packages(tmp_path), HOME=str(tmp_path), UNREAD="1")
    assert start.outcomes() == {"first": "restored", "second": "restored"}


@pytest.mark.parametrize(
    ("variant", "variables", "text"),
    [
        ("private", {}, "model._private has changed"),
        ("none", {}, "model.limit has changed"),
        ("nested", {}, "model.strength['default'][0] has changed"),
        ("slot", {}, "model.options.gain has changed"),
        ("enum", {}, "model.options.kind has changed"),
        ("class", {}, "shift has changed"),
        ("CPU tensor", {}, "model.small has changed"),
        ("pinned tensor", {}, "model.pinned has changed"),
        ("array", {}, "model.array has changed"),
        ("function", {}, "model.activation has changed"),
        ("set", {}, "model.targets has changed"),
        ("counter's start", {}, "model.calls has changed"),
        ("constructor's global", {}, "OFFSET has changed"),
        ("replaced function", {}, "torch.nn.functional.softsign is new"),
        ("count", {}, "num_gpus has changed"),
        ("view", {}, "view()['gain'] has changed"),
        ("thread's own", {}, "local.gain has changed"),
        ("context variable", {}, "context.get() has changed"),
        ("bound lookup", {}, "lookup.__self__['gain'] has changed"),
        ("frozen key", {}, "by_key[key "),
        ("order of names", {}, "steps (its order) has changed"),
        ("under an id", {}, "by_id[item 0] has changed"),
        ("in a shuffled dict", {}, "shuffled['a7'] has changed"),
        ("hook", {}, "model.inner._forward_hooks is new"),
        ("global hook", {}, "_global_forward_hooks[item 0] is new"),
        ("", {"GAIN": "2"}, "environment variable GAIN has changed"),
        ("", {"FACTOR": "2"}, "FACTOR has changed"),
    ],
)
def test_a_changed_value_is_a_miss_that_names_it(restore, variant, variables, text):
    start = restore(variant, **variables)
    assert start.outcomes() == {"first": "condition_failed", "second": "earlier_miss"}
    assert text in start.message("first")


def test_a_value_that_changes_between_stages_is_a_miss(restore):
    assert restore("between stages").outcomes() == {"first": "restored", "second": "condition_failed"}


def test_an_upgraded_package_is_a_miss(restore, tmp_path):
    start = restore(PACKAGES=packages(tmp_path, LAYERS.replace("1.5", "2.5")))
    assert "the source of installed_layers.py has changed" in start.message("first")


@pytest.mark.parametrize(
    ("variable", "text"), [("SECRET", "model.unusual.tenants[key "), ("TOKEN", "setting token")]
)
def test_no_secret_reaches_the_archive_the_report_or_the_log(captured, restore, variable, text):
    start = restore(**{variable: "hunter2-now"})
    assert text in start.message("first")
    assert "hunter2" not in start.log + captured.report.read_text()
    assert b"hunter2" not in saved_bytes(captured.archive)


def test_only_a_stage_that_sets_something_up_on_the_host_runs(program, captured, tmp_path):
    starts = program(
        "notice.py",
        EFFECTS="1",
        TRITON_CACHE_DIR=str(tmp_path),
        **TRITON_TOOLS,
        **captured.variables,
    )
    assert "warning" not in starts.capture().log
    # The last graph has no warm-up, and misses after the stage that compiled its code was skipped.
    start = starts.restore("after compiling")
    assert {name: how for name, how in start.outcomes().items() if how != "restored"} == {
        "calibrates": "always_runs",
        "tunes": "always_runs",
        "event": "always_runs",
        "compiled": "condition_failed",
    }
    for stage, path in (("calibrates", "calibrated.scale"), ("tunes", "halve.cache"), ("event", "done")):
        assert f"{path} on the host" in start.message(stage)
