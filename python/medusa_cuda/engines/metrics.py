"""Shows on the engine's Prometheus endpoint how its start went. docs/reference.md lists the metrics.

The workers know the outcome, and another process serves the endpoint. So each process adds its samples to a
file in memory, which the first process holds open and the others reach through /proc. A collector in the
default registry reads that file. In prometheus_client's multiprocess mode the endpoint reads only a folder,
so each process also leaves its samples there.

Nothing here runs during a capture, and a failure costs only the metrics.
"""

import contextlib
import ctypes
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from medusa_cuda import _reporting, api
from medusa_cuda.engines import timing

_FILE = "MEDUSA_ENGINE_METRICS"  # for the processes that the engine starts later
_FILE_NAME = "medusa-metrics"
_MULTIPROCESS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_MFD_CLOEXEC = 1
_FOLDER_FILE_BYTES = 1 << 14

RESTORED = "medusa_start_restored"
MISS = "medusa_start_miss"
STAGES = "medusa_start_stages"
SECONDS = "medusa_start_seconds"
PHASE_SECONDS = "medusa_start_phase_seconds"
# How the values of several processes are merged, and the help text.
_GAUGES = {
    RESTORED: (min, "1 if every rank restored all that the archive saved, and otherwise 0."),
    MISS: (max, "1 for the reason why this start, or a part of it, was not restored."),
    STAGES: (max, "The number of stages that were restored, that always run, and that missed."),
    SECONDS: (max, "The time from the start of the engine's first process until the server was ready."),
    PHASE_SECONDS: (max, "The time that each phase of the start took, on the slowest rank."),
}
_PHASES_END = "end"  # a sample that is not shown: when a rank's last phase ended


class Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


_phase_ends: dict[str, float] = {}
_has_collector = False


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        api.log(f"the engine's metrics will not show how this start went: {error!r}")


def _shared_file() -> str:
    """If the first process has ended, its number may now be another's."""
    path = os.environ[_FILE]
    if not os.readlink(path).startswith(f"/memfd:{_FILE_NAME}"):
        raise FileNotFoundError(path)
    return path


def _merged() -> list[Sample]:
    found: dict[str, Sample] = {}
    for line in Path(_shared_file()).read_text().splitlines():
        for one in (Sample(*fields) for fields in json.loads(line)):
            key = repr(one[:2])
            merge = _GAUGES.get(one.name, (max,))[0]
            found[key] = one._replace(value=merge(one.value, found.get(key, one).value))
    return list(found.values())


class _Collector:
    def describe(self) -> list[Any]:
        return []

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily

        try:
            samples = _merged()
        except (OSError, ValueError, KeyError):  # the engine's own metrics must still be served
            return
        for name, (_, text) in _GAUGES.items():
            family = GaugeMetricFamily(name, text)
            for one in samples:
                if one.name == name:
                    family.add_sample(*one)
            if family.samples:
                yield family


def _leave_in(folder: Path, samples: list[Sample]) -> None:
    """A `Gauge` would not do, since it chooses its mode when prometheus_client is first imported."""
    from prometheus_client.mmap_dict import MmapedDict, mmap_key

    for merge in (min, max):
        path = folder / f"gauge_{merge.__name__}_medusa-{os.getpid()}-{time.monotonic_ns()}.db"
        draft = path.with_suffix(".draft")
        # On a full disk this write raises an error, where one through the mapping would end the process.
        draft.write_bytes(bytes(_FOLDER_FILE_BYTES))
        with contextlib.closing(MmapedDict(str(draft))) as values:
            for name, labels, value in samples:
                if name in _GAUGES and _GAUGES[name][0] is merge:
                    key = mmap_key(name, name, list(labels), list(labels.values()), _GAUGES[name][1])
                    values.write_value(key, value, 0.0)
        draft.rename(path)


def _publish(samples: Iterable[Sample]) -> None:
    samples = list(samples)
    if folder := os.environ.get(_MULTIPROCESS_FOLDER):
        _leave_in(Path(folder), samples)
    with open(_shared_file(), "ab", buffering=0) as file:
        file.write(json.dumps(samples).encode() + b"\n")


def begin(*, uses_default_registry: bool) -> None:
    """Call it in each process of a start under `medusa run`, before the engine starts another."""
    global _has_collector
    with _harmless():
        is_first = _FILE not in os.environ
        if is_first:
            # Pythons that were built for an old C library have no `os.memfd_create`.
            descriptor = ctypes.CDLL(None).memfd_create(_FILE_NAME.encode(), _MFD_CLOEXEC)
            os.environ[_FILE] = f"/proc/{os.getpid()}/fd/{descriptor}"
            # A container that restarts finds the files of its last start.
            if folder := os.environ.get(_MULTIPROCESS_FOLDER):
                for earlier in Path(folder).glob("gauge_*_medusa-*"):
                    earlier.unlink(missing_ok=True)
        if not _has_collector and (
            (is_first and uses_default_registry) or "prometheus_client" in sys.modules
        ):
            from prometheus_client import REGISTRY

            _has_collector = True
            REGISTRY.register(_Collector())


def end_phase(name: str) -> None:
    _phase_ends[name] = timing.since_start()


def _outcome(declined: str | None) -> Iterator[Sample]:
    tally = _reporting.tally()
    reason = declined or tally.reason or (None if tally.stages.get("restored") else "nothing_saved")
    yield Sample(RESTORED, {}, int(reason is None))
    if reason is not None:
        yield Sample(MISS, {"reason": reason}, 1)
    for outcome, count in tally.stages.items():
        yield Sample(STAGES, {"outcome": outcome}, count)
    began = 0.0
    for phase, end in _phase_ends.items():
        yield Sample(PHASE_SECONDS, {"phase": phase}, round(end - began, 3))
        began = end
    yield Sample(_PHASES_END, {}, began)


def _publish_rest() -> None:
    """The server may be ready before a rank has published or after, so both call this."""
    known = {one.name: one.value for one in _merged()}
    if SECONDS in known and _PHASES_END in known:
        _publish(
            [Sample(PHASE_SECONDS, {"phase": "rest"}, round(max(known[SECONDS] - known[_PHASES_END], 0), 3))]
        )


def publish_outcome(declined: str | None = None) -> None:
    """Call it when a rank's start has ended, or with the reason for which the plugin has left it."""
    if _FILE in os.environ:
        with _harmless():
            _publish(_outcome(declined))
            _publish_rest()


def publish_ready(seconds: float) -> None:
    """Call it in the process that serves, once it is ready."""
    if _FILE in os.environ:
        with _harmless():
            _publish([Sample(SECONDS, {}, round(seconds, 3))])
            _publish_rest()
