"""Runs a row of the matrix of models and features, and writes the results into docs/deploy/models.md.

    matrix.py RESULTS PAGE      puts the folder's results into the page's tables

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
HEADINGS = ("Row", "Covers", "Architecture", "Flags")  # a column for each release follows
# Engines compile their allocator of NCCL's memory into TMPDIR. That takes minutes, so the result is kept.
BUILDS_EXTENSIONS = {
    "TMPDIR": Path(sys.prefix, "tmp"),
    "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",  # for ninja
    "CUDA_HOME": Path(sys.prefix, "toolkit"),
}


class Row(NamedTuple):
    covers: str  # for the table
    write: Callable  # takes the folder `model`, which does not exist. It may write others beside it.
    flags: tuple = ()
    variables: dict = {}  # noqa: RUF012
    ask: Callable | None = None  # takes the client, and returns answers besides the usual ones
    shows: tuple = ()  # texts in the restored start's log, which show that the engine uses the feature


def _captures(calls):
    """Counts the graphs that the engine captured, in the emulator's log of calls.

    Medusa issues NCCL's calls again under capture, which it begins with cuStreamBeginCaptureToGraph.
    """
    with calls.open() as lines:
        return sum(" cuStreamBeginCapture" in line and "ToGraph" not in line for line in lines)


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


def _read_table(text):
    """Returns the rows of a table that `_write_table` wrote. Each maps the columns' headings to its cells."""
    lines = [
        [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in text.strip().splitlines()
    ]
    return {cells[0].strip("`"): dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]}


def _write_table(rows):
    releases = sorted(
        {heading for row in rows.values() for heading in row} - set(HEADINGS),
        key=lambda release: [*map(int, re.findall(r"\d+", release))],
        reverse=True,
    )
    headings = [*HEADINGS, *releases]
    lines = [headings, ["---"] * len(headings)]
    lines += [[rows[name].get(heading, "not run") for heading in headings] for name in sorted(rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _updated_table(text, results, engine):
    """Cells without a result are kept, unless their row now has another description, model or flags."""
    rows = _read_table(text)
    for path in sorted(results.glob(f"{engine} *.json"), key=lambda path: path.stat().st_mtime):
        _, release, name = path.stem.split()
        result = json.loads(path.read_text())
        flags = " ".join(result["flags"])
        cells = [f"`{name}`", result["covers"], f"`{result['model']}`", flags and f"`{flags}`"]
        described = {heading: cell.replace("|", r"\|") for heading, cell in zip(HEADINGS, cells, strict=True)}
        if not described.items() <= rows.get(name, {}).items():
            rows[name] = described
        rows[name][release] = "{} of {}".format(*result["graphs"]) if result["graphs"] else "**fails**"
    return _write_table(rows)


def update_page(results, page):
    text = page.read_text()
    for engine in ENGINES:
        opening, closing = f"<!-- {engine}: scripts/test engines matrix writes this -->\n", "<!-- end -->"
        before, _, rest = text.partition(opening)
        table, _, after = rest.partition(closing)
        text = f"{before}{opening}\n{_updated_table(table, results, engine)}\n{closing}{after}"
    page.write_text(text)


if __name__ == "__main__":
    update_page(*map(Path, sys.argv[1:]))
