"""Finds calls that the manylinux wheels could not link, without building those wheels."""

import re
import shutil
import unittest
from pathlib import Path

from installs import BUILD, SCRATCH, run

# The headers of glibc and libstdc++ use these by themselves, and only where they exist.
CHOSEN_BY_HEADERS = re.compile(
    r"[fl]?stat(at)?(64)?|mknod(at)?|__isoc23_\w+|__libc_single_threaded|_dl_find_object|arc4random|"
    r"pthread_(cond_clockwait|mutex_clocklock|rwlock_clock(rd|wr)lock)"
)


def glibc_symbols(which: str, *files: Path) -> set[str]:
    return set(re.findall(r" (\w+)@@?GLIBC_", run("nm", "--dynamic", which, *files)))


class OldGlibc(unittest.TestCase):
    @unittest.skipUnless(shutil.which("micromamba"), "glibc 2.28 comes from conda-forge")
    def test_glibc_2_28_has_every_function_that_the_installed_programs_call(self) -> None:
        old, prefix = SCRATCH / "glibc", SCRATCH / "for-symbols"
        run(
            "micromamba",
            "create",
            "--yes",
            "--prefix",
            old,
            "--override-channels",
            "-c",
            "conda-forge",
            "sysroot_linux-64=2.28",
        )
        offered = glibc_symbols("--defined-only", *old.glob("*/sysroot/lib64/*-2.28.so"))
        run("cmake", "--install", BUILD, "--prefix", prefix)
        programs = [
            path for path in prefix.rglob("*") if path.is_file() and path.read_bytes().startswith(b"\x7fELF")
        ]
        called = glibc_symbols("--undefined-only", *programs)
        self.assertIn("pthread_create", called)
        self.assertEqual({name for name in called - offered if not CHOSEN_BY_HEADERS.fullmatch(name)}, set())
