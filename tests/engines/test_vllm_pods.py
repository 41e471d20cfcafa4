"""The deployment page's workflow: one capture from empty caches, and then many pods that all differ."""

import json
import re
import shutil

import pytest
from conftest import MODELS, PODS, ROOT, pod, saved_bytes
from test_vllm import always_running, assert_restored, empty_home, serve  # noqa: F401

SECRETS = {"S3_SECRET_ACCESS_KEY": "hunter2-s3", "HF_TOKEN": "hunter2-hub"}
SECRET_FLAGS = ("--additional-config", json.dumps({"store": {"secret": "hunter2-store"}}))


@pytest.fixture(scope="module", params=list(MODELS))
def captured(request, serve, make_model, tmp_path_factory):  # noqa: F811
    home = empty_home(tmp_path_factory.mktemp("home"))
    server = serve(make_model(**MODELS[request.param]), *SECRET_FLAGS, **home | SECRETS)
    server.capture_start = server.capture()
    server.answers = server.normal().answers
    server.verify_start = server.until_exit(["verify", server.archive])
    shutil.rmtree(home["HOME"])  # no pod has the capture's files
    return server


def test_the_capture_saves_every_graph_and_prints_no_traceback(captured):
    assert all(name.startswith("warm-up/") for name in always_running(captured.capture_start))
    assert captured.capture_start.lines("warning") == []
    assert captured.capture_start.lines("that filling them took here")
    log = captured.capture_start.log
    assert log.count("Traceback") == log.count(
        "No module named 'torchcodec'"
    )  # which every start here prints


def test_the_archive_holds_no_secret(captured):
    assert b"cubin" in saved_bytes(captured.archive)
    assert b"hunter2" not in saved_bytes(captured.archive)
    assert "hunter2" not in "".join(captured.capture_start.lines())


def test_verify_accepts_the_archive(captured):
    start = captured.verify_start
    assert start.status == 0, start.log[-8000:]
    assert start.lines("warning") == []


@pytest.mark.parametrize("number", range(PODS))
def test_each_pod_restores(captured, number, tmp_path):
    method = "spawn" if number % 2 else "fork"
    metrics = ["--enable-mfu-metrics"] if number % 3 == 0 else []
    servers = ["--api-server-count", 2] if number % 5 == 4 else []  # in Prometheus' multiprocess mode
    start = captured.restore(*metrics, *servers, VLLM_WORKER_MULTIPROC_METHOD=method, **pod(number, tmp_path))
    assert_restored(start)
    assert start.answers == captured.answers
    start.assert_metrics()
    for name in re.findall(r"medusa_start_restored|vllm:\w+", (ROOT / "deploy/alerts.yaml").read_text()):
        assert f"# TYPE {name} gauge" in start.metrics_page
