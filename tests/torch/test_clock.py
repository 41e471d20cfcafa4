"""The clock by which capture times a stage."""

import types

from medusa_cuda.torch import _clock


def test_an_examination_inside_another_is_taken_off_once(monkeypatch):
    seconds = [0.0]
    monkeypatch.setattr(_clock, "time", types.SimpleNamespace(perf_counter=lambda: seconds[0]))
    monkeypatch.setattr(_clock, "_examining", 0.0)
    seconds[0] += 1
    with _clock.examining():
        seconds[0] += 2
        with _clock.examining():
            seconds[0] += 4
    assert _clock.now() == 1
