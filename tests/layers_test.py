"""Imports point one way: between the layers, and between the folders inside a layer."""

import re
import unittest
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parent.parent

# A folder may import those in later rows, and none in its own row. "." is the layer's own files.
Order = list[list[str]]
LAYERS: Order = [
    ["cli"],
    ["evaluation", "interpose", "self_test"],
    ["capture", "restore"],
    ["evidence"],
    ["runtime"],
    ["serialization"],
    ["support"],
]
FOLDERS: dict[str, Order] = {
    "interpose": [["."], ["hooks"], ["session"]],
    "restore": [["."], ["ranks", "unstaged"], ["graphs", "stages"], ["archive"], ["reporting"]],
    "runtime": [["."], ["ranks"], ["code", "memory"], ["graphs"], ["driver"]],
}

# All that the hooks and the C API may see of recording and restoring.
INTERFACE = {"interpose/session/session.hpp", "interpose/session/original.hpp"}
BEHIND_INTERFACE = ("interpose/session/", "capture/", "restore/", "evidence/")


def imports() -> Iterator[tuple[str, str]]:
    """Yields each source file of the layers with each of the project's files that it includes."""
    for layer in (name for row in LAYERS for name in row):
        for path in sorted((ROOT / layer).rglob("*.[ch]pp")):
            for imported in re.findall(r'^\s*#\s*include "(.+)"', path.read_text(), re.MULTILINE):
                yield path.relative_to(ROOT).as_posix(), imported


def points_down(order: Order, source: str, target: str) -> bool:
    rows = {name: number for number, row in enumerate(order) for name in row}
    return source in rows and target in rows and (source == target or rows[source] < rows[target])


def folder_of(path: str) -> str:
    parts = PurePosixPath(path).parts
    return parts[1] if len(parts) > 2 else "."


def is_allowed(source: str, target: str) -> bool:
    source_layer, target_layer = source.split("/")[0], target.split("/")[0]
    if ".." in PurePosixPath(target).parts or not points_down(LAYERS, source_layer, target_layer):
        return False
    if source.startswith(("interpose/hooks/", "interpose/api.")) and target.startswith(BEHIND_INTERFACE):
        return target in INTERFACE
    if source_layer == target_layer and source_layer in FOLDERS:
        return points_down(FOLDERS[source_layer], folder_of(source), folder_of(target))
    return True


class Layers(unittest.TestCase):
    def test_every_import_points_down(self) -> None:
        found = list(imports())
        self.assertGreater(len(found), 300)
        self.assertEqual(
            [f"{one} includes {other}" for one, other in found if not is_allowed(one, other)], []
        )

    def test_the_rules_refuse_each_kind_of_wrong_import(self) -> None:
        for source, target in [
            ("runtime/process.cpp", "capture/recorder.hpp"),
            ("capture/recorder.cpp", "restore/restorer.hpp"),
            ("runtime/process.cpp", "emulator/driver/stream.hpp"),
            ("runtime/driver/driver.cpp", "runtime/memory/memory.hpp"),
            ("runtime/driver/driver.cpp", "runtime/driver/../memory/memory.hpp"),
            ("restore/unstaged/early_code.cpp", "restore/restorer.hpp"),
            ("restore/unlisted/file.cpp", "restore/archive/source.hpp"),
            ("interpose/api.cpp", "interpose/session/mode.hpp"),
            ("interpose/hooks/graph_hooks.cpp", "restore/unstaged/handed_graphs.hpp"),
        ]:
            self.assertFalse(is_allowed(source, target), f"{source} includes {target}")


if __name__ == "__main__":
    unittest.main()
