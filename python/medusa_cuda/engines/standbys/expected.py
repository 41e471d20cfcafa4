"""The spawns that a recording start saw. The start plan holds one file for each process that spawned any."""

import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from medusa_cuda.engines.standbys import spawning

_EARLIER_VALUE = "\0"  # stands for a variable's value at the start, inside a search path that has grown
_READ_AT_EXEC = ("LD_", "PYTHON")
_ONE_STARTS_OWN = re.compile(r"/|\d{6}")  # a path, or a long number such as a time


class Spawn(NamedTuple):
    name: str
    modules: list[str]
    main_module: str | None  # or None for a script
    # The variables that the parent had changed are of two kinds. A standby starts with the settings, where
    # None unsets one. The others are given to it at the hand-over, since their values are not known before.
    settings: dict[str, str | None]
    late_variables: list[str]

    @classmethod
    def of(
        cls, request: spawning.Request, at_start: Mapping[str, str], is_secret: Callable[[str], bool]
    ) -> "Spawn":
        settings: dict[str, str | None] = {}
        late = []
        for name in sorted({*at_start, *os.environ}):
            was, now = at_start.get(name), os.environ.get(name)
            if was == now:
                continue
            if now and name.startswith(_READ_AT_EXEC):
                settings[name] = now.replace(was, _EARLIER_VALUE) if was else now
            elif now and (is_secret(name) or _ONE_STARTS_OWN.search(now) or name.startswith("MEDUSA_")):
                late.append(name)
            else:
                settings[name] = now
        main = getattr(sys.modules["__main__"].__spec__, "name", None)
        return cls(request.name, request.modules, main, settings, late)

    def environment(self, at_start: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that the child will get, as far as they can be foreseen."""
        foreseen = dict(at_start)
        for name, value in self.settings.items():
            if value is None:
                foreseen.pop(name, None)
            else:
                foreseen[name] = value.replace(_EARLIER_VALUE, at_start.get(name, ""))
        return foreseen

    def is_ruled_out(self, at_start: Mapping[str, str]) -> bool:
        """Whether the engine chose to spawn by a variable, which the user has now set to something else."""
        return any(value == "spawn" != at_start.get(name, value) for name, value in self.settings.items())


def _path(process: str) -> Path:
    import _medusa_startup as plan

    return Path(plan.spawns_file(process))


def write(process: str, spawns: list[Spawn]) -> None:
    path = _path(process)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.tmp")
    partial.write_text(json.dumps([one._asdict() for one in spawns]))
    partial.replace(path)


def read(process: str) -> list[Spawn]:
    """`process` is a program's name, or a child's."""
    path = _path(process)
    return [Spawn(**one) for one in json.loads(path.read_bytes())] if path.exists() else []
