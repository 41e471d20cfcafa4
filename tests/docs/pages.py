"""Reads the code blocks, links and headings of a Markdown page."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_BLOCK = re.compile(
    r"(?:^<!-- (?P<mark>[^\n]*) -->\n)?^```(?P<language>[^\n]*)\n(?P<text>.*?)^```$", re.MULTILINE | re.DOTALL
)
_OTHER_BLOCK = re.compile(r"(?<=\n\n)(?: {4}|\t)\S.*|^ *(?:```|~~~).*", re.MULTILINE)


class Block(NamedTuple):
    mark: str  # the comment on the line before it
    language: str
    text: str


def blocks(page: str) -> list[Block]:
    """Returns the fenced blocks, and then the first line of each block of another form, with no language."""
    fenced = [Block(one["mark"] or "", one["language"], one["text"]) for one in _BLOCK.finditer(page)]
    return fenced + [Block("", "", line) for line in _OTHER_BLOCK.findall(_BLOCK.sub("", page))]


def anchors(page: str) -> set[str]:
    """Returns the anchors that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", page), re.MULTILINE)
    names = Counter(re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings)
    return {f"{name}-{number}" if number else name for name in names for number in range(names[name])}


def links(page: str) -> list[str]:
    """Returns the relative links."""
    targets = re.findall(r"\]\(([^)\s]+)\)", _BLOCK.sub("", page))
    return [one for one in targets if not re.match(r"\w+:", one)]


def is_broken(link: str, source: Path) -> bool:
    name, _, anchor = link.partition("#")
    target = source.parent / name if name else source
    if not anchor:
        return not target.exists()
    return not target.is_file() or anchor not in anchors(target.read_text())
