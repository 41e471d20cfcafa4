"""The manual's links lead somewhere, and the commands of the README and the guides work."""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from pages import is_broken, links
from walkthrough import PROMETHEUS, ROOT, follow, steps_of

SKIPPED = 77  # as tests/docs/CMakeLists.txt tells CTest
PROMTOOL = PROMETHEUS / "usr/bin/promtool"
NAMES = subprocess.check_output(
    ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"], text=True
)
FILES = [ROOT / name for name in NAMES.split("\0") if (ROOT / name).is_file()]
PAGES = [path for path in FILES if path.suffix == ".md"]
GUIDES = [
    *(ROOT / name for name in ("README.md", "docs/commands.md", "docs/reference.md")),
    *(page for page in PAGES if page.parent in (ROOT / "docs/deploy", ROOT / "docs/integrate")),
]


class Links(unittest.TestCase):
    def test_every_link_has_its_file_and_heading(self) -> None:
        broken = [
            f"{page}: {one}" for page in PAGES for one in links(page.read_text()) if is_broken(one, page)
        ]
        self.assertEqual(broken, [])

    def test_every_page_that_a_file_names_exists(self) -> None:
        named = [
            (path, one)
            for path in FILES
            for one in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
        ]
        self.assertIn((ROOT / "include/medusa/medusa.h", "docs/integration.md"), named)
        self.assertEqual([f"{path}: {one}" for path, one in named if is_broken(one, ROOT / "README.md")], [])

    def test_another_page_links_to_every_page_of_the_manual(self) -> None:
        linked = {
            (page.parent / one.partition("#")[0]).resolve()
            for page in PAGES
            for one in links(page.read_text())
        }
        self.assertEqual([page for page in PAGES if ROOT / "docs" in page.parents and page not in linked], [])


class Blocks(unittest.TestCase):
    def test_every_block_of_a_guide_is_run_or_has_a_reason(self) -> None:
        for page in GUIDES:
            with self.subTest(str(page.relative_to(ROOT))):
                steps_of(page.read_text())


@unittest.skipUnless(PROMTOOL.exists(), "scripts/test has not fetched Prometheus")
class Commands(unittest.TestCase):
    def test_each_guide_can_be_followed(self) -> None:
        for page in GUIDES:
            with self.subTest(str(page.relative_to(ROOT))):
                follow(page.read_text())

    def test_the_alert_rules_pass_their_tests(self) -> None:
        subprocess.run([PROMTOOL, "test", "rules", ROOT / "tests/alerts_test.yaml"], check=True)


class FaultyPages(unittest.TestCase):
    """Each of the checks above can fail."""

    def test_a_missing_file_or_heading_is_found(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            page = Path(folder, "page.md")
            page.write_text(
                "# A `b`'s c\n# A `b`'s c\n```sh\n# d\n```\n"
                "[1](#a-bs-c) [2](page.md#a-bs-c-1) [3](#d) [4](other.md) [5](https://example.invalid)"
            )
            self.assertEqual(
                [one for one in links(page.read_text()) if is_broken(one, page)], ["#d", "other.md"]
            )

    def test_a_block_that_would_escape_the_test_is_refused(self) -> None:
        for page in (
            "Run:\n\n    medusa run\n",
            "- Run:\n  ```sh\n  medusa run\n  ```\n",
            "```\nmedusa run\n```\n",
            "```bash\nmedusa run\n```\n",
            "<!-- not run -->\n```sh\nmedusa run\n```\n",
            "<!-- run by: scripts/none -->\n```sh\nmedusa run\n```\n",
            "<!-- not run: it is slow -->\n```sh\nmedusa run\n```\n```output\nrestored\n```\n",
        ):
            with self.subTest(page), self.assertRaises(ValueError):
                steps_of(page)

    def test_a_failed_command_or_other_output_is_found(self) -> None:
        follow("```sh\necho one two; echo three\n```\n```output\none ...\nthree\n```\n")
        for page in (
            "```sh\nfalse | cat\ntrue\n```\n",
            "```sh\necho one; echo two\n```\n```output\ntwo\none\n```\n",
            "```sh\necho one\n```\n```sh\necho two\n```\n```output\none\n```\n",
            "<!-- serves -->\n```sh\ntrue\n```\n",
        ):
            with self.subTest(page), self.assertRaises(AssertionError):
                follow(page)


if __name__ == "__main__":
    result = unittest.main(exit=False).result
    sys.exit(1 if not result.wasSuccessful() else SKIPPED if result.skipped else 0)
