"""Keeps the garbage collector from examining objects while modules are being imported.

Imports make millions of objects that live for good, and Python examines each of them many times over. Here, a
collection of young objects that falls due during an import finds nothing to examine: the objects go straight
to the oldest generation, where the next full collection finds whatever garbage is among them. The collector
stays enabled and keeps its thresholds, so the program sees no setting changed.
"""

import gc
import sys

# A program can do all its work inside an import. Its garbage is collected as usual after this many objects.
_MOST_OBJECTS = 3_000_000
# Python 3.12 freezes a few hundred objects itself. A program that calls gc.freeze() freezes many thousands.
_FROZEN_BY_PYTHON = 2000


def install() -> None:
    imports_under_way = sys.modules["_frozen_importlib"]._module_locks
    objects_left = _MOST_OBJECTS
    is_hiding = False

    def around_collection(phase: str, details: dict[str, int]) -> None:
        nonlocal objects_left, is_hiding
        if is_hiding:
            is_hiding = False
            gc.unfreeze()
        elif phase == "start" and details["generation"] == 0 and imports_under_way and objects_left > 0:
            if gc.get_freeze_count() > _FROZEN_BY_PYTHON:  # unfreezing would undo the program's own choice
                objects_left = 0
                return
            objects_left -= gc.get_threshold()[0]
            is_hiding = True
            gc.freeze()

    gc.callbacks.append(around_collection)
