"""Keeps the garbage collector from examining, again and again, the objects that imports make.

Imports make millions of objects that live for good. Here, as each module begins to load, the young objects go
straight to the oldest generation, where the next full collection finds whatever garbage is among them. That
also resets the collector's counts, so the older generations rarely fall due while modules are loading.

This must not use `gc.callbacks`. Python runs a pending signal handler inside such a callback and discards
what it raises, so the program would miss a Ctrl-C, or the `sys.exit` of its handler for SIGTERM.
"""

import gc
import sys
from _frozen_importlib_external import SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# A program can load modules for as long as it runs. Its garbage is collected as usual after this many.
_MOST_MODULES = 20_000
# Python 3.12 freezes a few hundred objects itself. A program that calls gc.freeze() freezes many thousands.
_FROZEN_BY_PYTHON = 2000

_modules_left = _MOST_MODULES
are_imports_frozen = False


def freeze_imports() -> None:
    """Keeps every later collection from examining the objects that exist now."""
    global _modules_left, are_imports_frozen
    if not are_imports_frozen:
        _modules_left, are_imports_frozen = 0, True
        gc.freeze()


def install() -> None:
    usual_way = SourceFileLoader.create_module

    def create_module(loader: SourceFileLoader, spec: "ModuleSpec") -> "ModuleType | None":
        global _modules_left
        if _modules_left > 0 and gc.get_freeze_count() > _FROZEN_BY_PYTHON:
            _modules_left = 0  # unfreezing would undo the program's own choice
        if _modules_left > 0:
            _modules_left -= 1
            try:
                gc.freeze()
            finally:
                gc.unfreeze()
        return usual_way(loader, spec)

    if sys.version_info < (3, 14):  # whose collector is incremental
        SourceFileLoader.create_module = create_module  # type: ignore[assignment]
