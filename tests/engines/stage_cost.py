"""Measures what the plugin adds to each stage of a Llama with 80 layers. docs/vllm.md gives the figures.

Usage, after `scripts/test engines vllm`: build/vllm/bin/python tests/engines/stage_cost.py FOLDER
If MEDUSA_LAST_RELEASE names that release's folder, as for `scripts/test release`, it is measured too.
"""

import os
import re
import statistics
import sys
from pathlib import Path

import conftest
from test_vllm import BENCH, PREFIX, SMALL, empty_home


def report(label, start):
    # The first stage always runs.
    times = [1e3 * float(one) for one in re.findall(r"added seconds: (\S+)", start.log)][1:]
    print(f"{label}: mean {statistics.mean(times):.0f} ms, most {max(times):.0f} ms, of {len(times)} stages")


folder = Path(sys.argv[1]).resolve()
conftest.write_model(folder / "model", num_hidden_layers=80)
variables = (
    BENCH | empty_home(folder / "home") | {"DISTURB_TIMING": 1, "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
)
server = conftest.Server(folder, [PREFIX / "bin/vllm", "serve", "model", *SMALL], lambda _: None, **variables)
if not (folder / "home").exists():
    server.normal(DISTURB_TIMING=None)  # which fills the caches

builds = {"this code": (conftest.MEDUSA, None)}
if release := os.environ.get("MEDUSA_LAST_RELEASE"):
    builds["the last release"] = Path(release, "bin/medusa"), Path(release, "python")
for name, (medusa, package) in builds.items():
    conftest.MEDUSA = medusa
    capture = ["capture", "--no-check", "-o", server.archive]
    report(f"{name}, recording", server.until_exit(capture, medusa=medusa, PYTHONPATH=package))
    restored = server.restore(PYTHONPATH=package)
    assert set(restored.outcomes().values()) == {"restored", "always_runs"}, restored.outcomes()
    report(f"{name}, restoring", restored)
