"""What a start tells its operator: the metrics, the report of a decline, and the words of a miss."""

import json
import os
import subprocess
import sys

import pytest
from conftest import MEDUSA, medusa_metrics

from medusa_cuda import api
from medusa_cuda._reporting import Change, Miss
from medusa_cuda.engines import causes, packages

# A front end, whose workers end their starts in different ways. It prints what its endpoint would serve.
SERVER = """
import os, subprocess, sys, tempfile
from medusa_cuda import api
from medusa_cuda.engines import gate, metrics, plugin

__version__, role = "2.0", sys.argv[1]
if plugin.is_wanted(uses_default_registry=True):
    seams = {"__main__:renamed": ()} if role == "unknown release" else {}
    plugin.fits(plugin.Engine("engine", "__main__", ["1.0"], (), (), ()), seams)
if role == "worker":
    if not gate.has_declined() and sys.argv[2] == "declines":
        gate.decline("engine", "it is odd")
    elif not gate.has_declined():
        metrics.end_phase("weights")
        api.stage_begin("graphs")
        api.stage_end()
        metrics.publish_outcome()
    sys.exit()
if folder := os.environ.get("LATE_FOLDER"):
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
if role == "ready first":
    metrics.publish_ready(100)
for ending in ("declines", "misses") if role in ("front", "unknown release") else ("misses",):
    subprocess.run([*sys.orig_argv[:-1], "worker", ending], check=True)
if role != "ready first":
    metrics.publish_ready(100)

import prometheus_client.multiprocess
registry = prometheus_client.REGISTRY
if os.path.isdir(os.environ.get("PROMETHEUS_MULTIPROC_DIR", "")):
    registry = prometheus_client.CollectorRegistry()
    prometheus_client.multiprocess.MultiProcessCollector(registry)
print(prometheus_client.generate_latest(registry).decode())
"""


def serve(role, *options, **variables):
    command = [MEDUSA, "run", "none", *options, "--", sys.executable, "-c", SERVER, role]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
    return medusa_metrics(done.stdout), done.stderr


def reasons(found):
    return {name.partition(":")[2] for name in found if name.startswith("miss:")}


@pytest.mark.parametrize("variable", ["UNUSED", "LATE_FOLDER"])
def test_the_workers_outcomes_reach_the_process_that_serves(variable, tmp_path):
    found, _ = serve("front", **{variable: str(tmp_path)})
    assert reasons(found) == {"unsupported", "archive_missing"}
    assert (found["restored"], found["stages:miss"], found["stages:restored"]) == (0, 1, 0)
    assert found["phase_seconds:weights"] > 0
    assert found["phase_seconds:weights"] + found["phase_seconds:rest"] == pytest.approx(100, abs=0.01)
    assert found["seconds"] == 100


def test_the_phases_add_up_if_the_server_is_ready_before_its_worker_has_published():
    found, _ = serve("ready first")
    assert found["phase_seconds:weights"] + found["phase_seconds:rest"] == pytest.approx(100, abs=0.01)


def test_an_unknown_release_shows_in_the_metrics_and_in_the_report(tmp_path):
    found, log = serve("unknown release", "--report", tmp_path / "report", LATE_FOLDER=str(tmp_path))
    assert (found["restored"], reasons(found)) == (0, {"unsupported_version"})
    (rank,) = json.loads((tmp_path / "report").read_text())["ranks"]
    assert (rank["stages"], rank["declined"]["reason"]) == ([], "unsupported_version")
    assert "it is 2.0, and Medusa was made for 1.0. Upgrade Medusa" in rank["declined"]["message"]
    assert log == f"medusa: engine starts normally: {rank['declined']['message']}\n"


def test_a_restart_does_not_show_the_last_starts_reason(tmp_path):
    serve("unknown release", PROMETHEUS_MULTIPROC_DIR=str(tmp_path))
    assert reasons(serve("misses", PROMETHEUS_MULTIPROC_DIR=str(tmp_path))[0]) == {"archive_missing"}


def test_metrics_that_cannot_be_written_do_not_stop_a_start(tmp_path):
    assert "metrics will not show" in serve("misses", LATE_FOLDER=str(tmp_path / "missing"))[1]


def origin_of(setting):
    group, _, name = setting.partition(".")
    return causes.flag(name) if group == "flags" else None


@pytest.fixture
def captured(monkeypatch):
    """Returns the wording of a start with these arguments and settings, and the capture's description."""

    def start(arguments, settings):
        monkeypatch.setattr(sys, "argv", ["engine", *arguments])
        made = causes.Causes(origin_of, ["ENGINE_*"])
        made.take_settings(settings, {"hunter2-other"})
        return made

    def restore(arguments, settings):
        made = start(arguments, settings)
        made.read_archive()
        return made

    settings = {"flags.max_len": "131072", "flags.derived": "1", "flags.dtype": "bfloat16"}
    secrets = {"flags.api_key": "hunter2", "flags.tenant": "hunter2-other", "extra.name": "hunter2"}
    given = ["--max-len", "131072", "--lora", "--hunter2"]
    (saved,) = start(given, settings | secrets | {"flags.lora": "{...}"}).conditions().values()
    assert b"hunter2" not in saved
    monkeypatch.setattr(api, "get_condition", lambda _: saved)
    monkeypatch.setattr("medusa_cuda._wording.chosen", None)
    return restore


def hidden(*settings):
    return Miss("config_changed", "", [Change(f"setting {one}", "digest 1", "digest 2") for one in settings])


def test_a_miss_names_the_flag_that_was_changed_and_not_what_follows_from_it(captured):
    now = captured(["--max_len=65536"], {"flags.max_len": "65536", "flags.dtype": "float16"})
    assert (
        now.of_miss(hidden("flags.derived", "flags.max_len", "inner.size"))
        == "--max-len was 131072 at capture, and is now 65536"
    )
    assert (
        now.of_miss(hidden("flags.dtype", "inner.size"))
        == "--dtype was bfloat16 at capture, and is now float16"
    )
    assert now.of_miss(hidden("flags.lora")) == "--lora was given at capture, and is not now"
    assert now.of_miss(hidden("inner.size")) == "setting inner.size has changed since capture"
    assert now.of_miss(hidden("flags.dtype", "weights")) == "the model's weights are not those of the capture"
    new = Miss("config_changed", "", [Change("setting ENGINE_FAST", None, '"1"')])
    assert now.of_miss(new) == "environment variable ENGINE_FAST was not set at capture, and is now 1"


def test_a_miss_names_the_package_whose_file_has_changed(captured, monkeypatch, tmp_path):
    was = packages.installed()["pytest"]
    for name, files in (("pytest", "pytest/layers.py,,\nlibs/libkernels.so.1,,\n"), ("other_one", "")):
        (tmp_path / f"{name}-99.0.dist-info").mkdir()
        (tmp_path / f"{name}-99.0.dist-info/RECORD").write_text(files)
    monkeypatch.syspath_prepend(tmp_path)
    now = captured([], {})
    blame = f"package pytest was {was} at capture, and is now 99.0"
    for cause in ("the source of pytest.layers has changed", "libkernels.so.1, which is loaded, has changed"):
        assert now.of_miss(Miss("condition_failed", cause, [])) == f"{cause}; {blame}"
    assert now.of_miss(Miss("buffer_changed", "it moved", [])) == (
        f"it moved; also, package other-one was not installed at capture, and is now 99.0; {blame}"
    )
    assert now.of_miss(Miss("out_of_memory", "it is full", [])) == "it is full"
