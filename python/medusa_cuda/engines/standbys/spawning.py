"""The seam at which `multiprocessing` starts a new interpreter."""

import multiprocessing
import multiprocessing.popen_spawn_posix
import multiprocessing.util
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from medusa_cuda.engines import patching

FLAG = "--multiprocessing-fork"  # the last word of a spawned child's command


class Request(NamedTuple):
    name: str
    modules: list[str]  # that the child imports to get its target and its arguments
    command: list[str]
    descriptors: list[int]

    @property
    def function(self) -> str:
        return self.name.partition(".")[2]

    @property
    def interpreter(self) -> list[str]:
        """The command without `-c CODE` and the flag."""
        return self.command[:-3]


def _module_of(thing: object) -> str:
    module = getattr(thing if callable(thing) else type(thing), "__module__", None)
    return module if isinstance(module, str) else "builtins"


def _modules_of(process: Any) -> list[str]:
    things = (process, process._target, *process._args, *process._kwargs.values())
    return [
        one
        for one in dict.fromkeys(map(_module_of, things))
        if one not in ("builtins", "__mp_main__", "__main__")
    ]


def _name_of(process: Any) -> str:
    """A child's generation and the function that it runs. A child of the program is of generation 1."""
    target = process._target or type(process)
    function = getattr(target, "__qualname__", type(target).__name__)
    return f"{len(process._identity)}.{_module_of(target)}.{function}"


def own_name() -> str | None:
    """The name by which this process's parent knows it, if `multiprocessing` started it."""
    return _name_of(multiprocessing.current_process()) if multiprocessing.parent_process() else None


def intercept(offer: Callable[[Request], int | None]) -> None:
    """`offer` sees each spawn. It returns the id of a child that stands for it, or None to let it happen."""
    spawning = threading.local()

    def launch(original: Callable[..., None], popen: object, process: object) -> None:
        spawning.process = process
        try:
            original(popen, process)
        finally:
            spawning.process = None

    def spawn(
        original: Callable[..., int], path: Any, words: Sequence[Any], descriptors: Sequence[int]
    ) -> int:
        process, command = getattr(spawning, "process", None), list(map(os.fsdecode, words))
        child = None
        if process is not None and command[-1] == FLAG and command[0] == os.fsdecode(path):
            child = offer(Request(_name_of(process), _modules_of(process), command, sorted(set(descriptors))))
        return child or original(path, words, descriptors)

    patching.wrap(multiprocessing.popen_spawn_posix.Popen, "_launch", launch)
    patching.wrap(multiprocessing.util, "spawnv_passfds", spawn)
