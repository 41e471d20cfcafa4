"""What a compiled model rests on, besides its Python objects and the settings.

Dynamo reads the model's code without running it, so no comparison of the code that a stage runs covers it.
"""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from medusa_cuda.engines import identity, patching
from medusa_cuda.torch import _sources
from medusa_cuda.torch._values import digest
from medusa_cuda.vllm import _config, _support

_VARIABLE = re.compile(rb"""(?:environ(?:\.get)?|getenv)\s*[(\[]\s*["'](\w+)["']""")
_DIFFERS_BETWEEN_PODS = (*_config.ENGINE.irrelevant_variables, "*_VISIBLE_DEVICES", "HOME", "HOSTNAME")


def compilers() -> str:
    """Returns a digest of Inductor's code and settings, and of Triton's."""
    return digest(str(patching.find(_support.COMPILER_FACTORS)()))


def _variable(name: str) -> str:
    return digest(repr(os.environ.get(name)))


def _source(name: str) -> str | None:
    return _sources.file_digest(name) if os.path.isabs(name) else _sources.module_digest(name)


class Basis(NamedTuple):
    compilers: str
    sources: dict[str, str | None]  # the digest of each traced module. One with no name is given by its path.
    variables: dict[str, str]  # the digest of each environment variable that those modules name

    @classmethod
    def of(cls, compilers: str, traced_files: Iterable[Any]) -> "Basis":
        paths = sorted(path for path in map(str, traced_files) if _sources.file_digest(path) is not None)
        modules = {_sources.loaded_file(name): name for name in list(sys.modules) if "_main__" not in name}
        names = {name.decode() for path in paths for name in _VARIABLE.findall(Path(path).read_bytes())}
        return cls(
            compilers,
            {modules.get(path, path): _sources.file_digest(path) for path in paths},
            {
                name: _variable(name)
                for name in sorted(names)
                if not identity.matches(name, _DIFFERS_BETWEEN_PODS)
            },
        )

    def change(self) -> str | None:
        """Returns why the model would now be traced otherwise."""
        for name, was in self.sources.items():
            if _source(name) != was:
                return f"the source of {name} has changed"
        for name, was in self.variables.items():
            if _variable(name) != was:
                return f"environment variable {name} has changed since capture"
        return None
