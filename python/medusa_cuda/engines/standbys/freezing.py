"""Keeps the objects of an engine's imports out of the full collections that the engine makes as it starts.

Each such collection takes over half a second when it has to examine the imports. `gc.freeze()` hides them.
"""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator

from medusa_cuda.engines import patching


def freeze_imports() -> None:
    """A standby calls this after its imports, and its parent at the hand-over."""
    import _medusa_startup as plan
    from _medusa_startup import collector

    if plan.is_on("gc"):
        collector.freeze_imports()


@contextlib.contextmanager
def imports_kept_frozen() -> Iterator[None]:
    """Put it around the engine's making of graphs. It does nothing unless `freeze_imports` has frozen them.

    Engines freeze the heap while they capture, only to make collections cheap, and then unfreeze and collect.
    Python can only unfreeze everything, which would bring the imports back. So inside this block neither call
    does anything, and all that is younger than the imports stays collectable. A freeze that the engine has
    not undone takes effect at the end.
    """
    collector = sys.modules.get("_medusa_startup.collector")
    if not (collector and collector.are_imports_frozen):
        yield
        return
    is_freeze_wanted = False

    def want(is_wanted: bool) -> Callable[[object], None]:
        def note(_original: object) -> None:
            nonlocal is_freeze_wanted
            is_freeze_wanted = is_wanted

        return note

    try:
        with (
            patching.wrapped(gc, "freeze", want(True)),
            patching.wrapped(gc, "unfreeze", want(False)),
            patching.wrapped(gc, "get_freeze_count", lambda count: count() if is_freeze_wanted else 0),
        ):
            yield
    finally:
        if is_freeze_wanted:
            gc.freeze()
