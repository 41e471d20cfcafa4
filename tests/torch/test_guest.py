"""The Python package does not harm the program that uses it."""

import os
import subprocess
import sys

import pytest

from medusa_cuda import api


def test_a_graph_that_cannot_be_built_still_replays(program):
    starts = program("one_graph.py")
    if "emulated" not in starts.capture().results[0]["gpu"]:
        pytest.skip("only the emulator can be made to refuse a graph")
    start = starts.restore(MEDUSA_EMULATOR_MISBEHAVE="no-memory")
    assert start.results[0]["restored"]
    assert start.results[0]["shown"] == [7, 16]
    assert start.log.count("issues its nodes one by one") == 1


def run_python(code, **streams):
    command = [sys.executable, "-c", f"import os; from medusa_cuda import api; {code}"]
    return subprocess.run(command, timeout=60, check=False, **streams)


def test_the_log_survives_a_pipe_with_no_reader():
    reader, writer = os.pipe()
    os.close(reader)
    try:
        assert run_python("api.log('a line')", stderr=writer).returncode == 0
    finally:
        os.close(writer)


def test_the_log_stays_out_of_a_file_that_took_descriptor_2(tmp_path):
    data = tmp_path / "data"
    code = (
        f"os.close(2); api.log('closed'); file = open({str(data)!r}, 'w'); "
        "assert file.fileno() == 2; api.log('reused')"
    )
    assert run_python(code).returncode == 0
    assert data.read_text() == ""


@pytest.mark.parametrize(("size", "asked"), [(100, 1), (2 << 20, 2)])
def test_another_call_makes_the_library_free_a_large_condition(monkeypatch, size, asked):
    keys = []

    def get_bytes(_name, key):
        keys.append(key)
        return bytes(size) if key == "cache" else None

    monkeypatch.setattr(api, "_get_bytes", get_bytes)
    assert api.get_condition("cache") == bytes(size)
    assert len(set(keys)) == asked
