"""Starts an engine's child processes early, so that they import their modules while the parent does.

A process that `multiprocessing` spawns first runs the program's main module, and then imports the modules of
its target and arguments. None of that needs anything from the parent. A standby is such a child, started as
the parent starts. It makes the same imports in the same order, and waits. When the engine spawns that child,
the standby is handed the command, the descriptors and the variables, and carries on as the child.

expected   what capture notes about each spawn, and the files that hold it
spawning   the seam in `multiprocessing`
parent     starts standbys, and decides whether one can stand for a spawn
waiting    the standby's own program
variables  which variables its imports have read
freezing   keeps the imports out of the engine's garbage collections
"""

import os
import sys
import threading

from medusa_cuda.engines.standbys import expected, parent, spawning
from medusa_cuda.engines.standbys.freezing import imports_kept_frozen as imports_kept_frozen

_is_noting = False


def begin() -> None:
    """The start plan calls this as Python starts, before the program's own code."""
    import _medusa_startup as plan

    spawns = expected.read(plan.program)
    parent.start_standbys(spawns, parent.Program.that_is_starting(spawns[0].main_module))


def _is_entry_point_of(package: str) -> bool:
    main = sys.modules["__main__"]
    module: str | None = getattr(main.__spec__, "name", None)
    script: str = vars(main).get("__file__", "")
    return package == (module.partition(".")[0] if module else os.path.basename(script))


def note_spawns(package: str) -> None:
    """In a recording start, notes the processes that this one spawns from now on.

    A script of the user's gets no standbys, because they would run its top-level code before its turn.
    """
    global _is_noting
    plan = sys.modules.get("_medusa_startup")
    if _is_noting or not (
        plan and plan.is_recording() and plan.is_on("imports") and _is_entry_point_of(package)
    ):
        return
    from medusa_cuda.engines import identity

    _is_noting = True
    spawns: list[expected.Spawn] = []
    noting = threading.Lock()  # vLLM spawns its workers on several threads

    def note(request: spawning.Request) -> None:
        try:
            with noting:
                spawns.append(expected.Spawn.of(request, plan.environment_at_start, identity.is_secret))
                expected.write(spawning.own_name() or plan.program, spawns)
        except OSError as error:
            plan.log(f"later starts will not import ahead for {request.function}: {error}")

    spawning.intercept(note)
