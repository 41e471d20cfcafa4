"""A run of some of the matrix's rows changes only their cells in the docs."""

import json

import matrix
import pytest

PAGE = """<!-- vllm: scripts/test engines matrix writes this -->

| Row | Covers | Architecture | Flags | 0.10.0 | 0.9.0 |
| --- | --- | --- | --- | --- | --- |
| `a` | A | `Model` | `--one\\|two` | not run | 8 of 8 |
| `b` | B | `Model` |  | 4 of 4 | 6 of 6 |

<!-- end -->
Some text.
<!-- sglang: scripts/test engines matrix writes this -->

| Row | Covers | Architecture | Flags | 1.0.1 |
| --- | --- | --- | --- | --- |
| `a` | A | `Model` |  | 2 of 2 |

<!-- end -->
"""


@pytest.mark.parametrize(
    ("row", "covers", "flags", "graphs", "before", "after"),
    [
        ("a", "A", ["--one|two"], [9, 10], "not run | 8 of 8", "9 of 10 | 8 of 8"),
        ("b", "B", [], None, "4 of 4", "**fails**"),
        ("b", "New", [], [5, 5], "B | `Model` |  | 4 of 4 | 6 of 6", "New | `Model` |  | 5 of 5 | not run"),
        ("b", "B|C", [], [4, 4], "B | `Model` |  | 4 of 4 | 6 of 6", r"B\|C | `Model` |  | 4 of 4 | not run"),
        ("c", "C", [], [1, 1], "6 of 6 |\n", "6 of 6 |\n| `c` | C | `Model` |  | 1 of 1 | not run |\n"),
    ],
)
def test_a_result_changes_only_its_own_row(tmp_path, row, covers, flags, graphs, before, after):
    page = tmp_path / "models.md"
    page.write_text(PAGE)
    result = {"covers": covers, "model": "Model", "flags": flags, "graphs": graphs}
    (tmp_path / f"vllm 0.10.0 {row}.json").write_text(json.dumps(result))
    matrix.update_page(tmp_path, page)
    assert page.read_text() == PAGE.replace(before, after)
