"""Runs a function on a module as soon as that module has loaded, before anything can take names from it."""

import sys
from _frozen_importlib_external import SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_actions: "dict[str, Callable[[ModuleType], None]]" = {}


def _install() -> None:
    """Only the modules that have an action load under a frame of ours, which tracebacks and warnings show."""
    usual_way = SourceFileLoader.create_module

    def create_module(loader: SourceFileLoader, spec: "ModuleSpec") -> "ModuleType | None":
        if action := _actions.get(spec.name):

            def exec_module(module: "ModuleType") -> None:
                del loader.exec_module
                loader.exec_module(module)
                action(module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return usual_way(loader, spec)

    SourceFileLoader.create_module = create_module  # type: ignore[assignment]


def after(name: str, action: "Callable[[ModuleType], None]") -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    if not _actions:
        _install()
    _actions[name] = action
