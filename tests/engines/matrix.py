"""Runs a row of the matrix of models and features, and makes the table in docs/models.md from the results.

    matrix.py RESULTS PAGE      rewrites the page's table from the folder of results

A row captures from empty caches, restores with an empty HOME, and must answer as a normal start does.
"""

import importlib.metadata
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

RESULTS = os.environ.get("MEDUSA_TEST_MATRIX")
only_on_request = pytest.mark.skipif(RESULTS is None, reason="scripts/test engines matrix runs it")
LEAST_SHARE = 0.9  # of a normal start's graphs, which a restored one must not capture
ENGINES = ("vllm", "sglang")


class Row(NamedTuple):
    covers: str  # for the table
    write: Callable  # takes the folder `model`, which does not exist. It may write others beside it.
    flags: tuple = ()
    variables: dict = {}  # noqa: RUF012
    ask: Callable | None = None  # takes the client, and returns answers besides the usual ones
    shows: tuple = ()  # texts in the restored start's log, which show that the engine uses the feature


def _captures(calls):
    """Counts the graphs that a start captured, in the emulator's log of calls."""
    with calls.open() as lines:
        return sum(" cuStreamEndCapture" in line for line in lines)


def check(engine, name, row, server, empty_home):
    """`server` has the row's flags and variables. `empty_home` gives the variables of a new HOME."""
    folder = server.folder
    result = Path(RESULTS, f"{engine} {importlib.metadata.version(engine)} {name}.json")
    architecture = json.loads((folder / "model/config.json").read_text())["architectures"][0]
    shown = {"covers": row.covers, "model": architecture, "flags": [*map(str, row.flags)], "graphs": None}
    result.write_text(json.dumps(shown))

    home = empty_home(folder / "home")
    assert server.capture(**home).lines("warning") == []
    evidence = json.loads(server.inspect())["evidence"]
    assert evidence["graphs_reached_by_answers"] == evidence["graphs"]
    restored = server.restore(
        MEDUSA_EMULATOR_CALL_LOG=folder / "restored.calls", **empty_home(folder / "pod")
    )
    normal = server.normal(MEDUSA_EMULATOR_CALL_LOG=folder / "normal.calls", **home)
    assert [text for text in row.shows if text not in restored.log] == []
    assert len({str(answer) for answer in normal.answers}) == len(normal.answers)
    assert restored.answers == normal.answers
    graphs = _captures(folder / "normal.calls")
    skipped = graphs - _captures(folder / "restored.calls")
    assert skipped >= LEAST_SHARE * graphs > 0, restored.outcomes()
    result.write_text(json.dumps(shown | {"graphs": [skipped, graphs]}))


def table(results, engine):
    rows, releases = {}, set()
    for path in sorted(results.glob(f"{engine} *.json")):
        _, release, name = path.stem.split()
        rows.setdefault(name, {})[release] = json.loads(path.read_text())
        releases.add(release)
    releases = sorted(releases, key=lambda release: [*map(int, re.findall(r"\d+", release))], reverse=True)
    lines = [["Row", "Covers", "Architecture", "Flags", *releases], ["---"] * (4 + len(releases))]
    for name, by_release in sorted(rows.items()):
        first = next(iter(by_release.values()))
        flags = " ".join(first["flags"]).replace("|", r"\|")
        cells = [by_release.get(release) for release in releases]
        counts = [
            "not run" if one is None else "{} of {}".format(*one["graphs"]) if one["graphs"] else "**fails**"
            for one in cells
        ]
        lines.append([f"`{name}`", first["covers"], f"`{first['model']}`", flags and f"`{flags}`", *counts])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) if rows else None


if __name__ == "__main__":
    results, page = map(Path, sys.argv[1:])
    text = page.read_text()
    for engine in ENGINES:
        if (new := table(results, engine)) is not None:
            opening, closing = f"<!-- {engine}: scripts/test engines matrix writes this -->\n", "<!-- end -->"
            before, _, rest = text.partition(opening)
            text = f"{before}{opening}\n{new}\n{closing}{rest.partition(closing)[2]}"
    page.write_text(text)
