"""The rules of release 502fec1, which compare a list of host values in place of a fingerprint.

They apply to that release's archives, and to a program that calls `compare_listed_only`. They are frozen.
"""

import functools
from collections.abc import Iterator
from typing import Any, cast

import torch

from medusa_cuda.torch import _paths
from medusa_cuda.torch._paths import Path, Roots

_ATTENTION = "_attn_implementation_internal"  # of the configs of transformers' models

is_chosen = False
# That release made the source of its own plugins config. `engines.last_release` puts their digests here.
plugin_sources: dict[str, str] = {}
# What tracked modules held when they were tracked: their classes, and numbers such as `eps`.
_facts: dict[str, str] = {}
_saved_facts: dict[str, str] = {}  # an earlier stage checks these, and a stage restores only after that one


def compare_listed_only() -> None:
    """For an engine that gives all its settings to `configure` and watches its own host state.

    Later stages then compare only tracked modules' public numbers and the numbers in the program's own
    functions. Those and the settings are saved as they are, so the caller must keep secrets out of them.
    """
    global is_chosen
    is_chosen = True


def _settings_of(thing: object, numbers: tuple[type, ...]) -> Iterator[tuple[str, str]]:
    words = (*getattr(type(thing), "__constants__", ()), _ATTENTION)  # other text may be a path
    for key, item in _paths.attributes(thing).items():
        kind = type(item)
        if (kind is str and key in words) or (
            (kind in numbers or (kind is tuple and item and all(type(one) in numbers for one in item)))  # type: ignore[attr-defined]
            and not key.startswith("_")
            and key != "training"
        ):
            yield key, repr(item)


def note_tracked(path: Path, thing: object, *, has_staged: bool) -> None:
    # A whole number may count calls, which a skipped stage does not make.
    numbers = (bool, float) if has_staged else (bool, float, int)
    if issubclass(type(thing), torch.nn.Module) or _ATTENTION in _paths.attributes(thing):
        where = _paths.describe(path, shows_all_keys=True)
        _facts[f"the class of {where}"] = type(thing).__qualname__
        _facts.update((f"{where}.{key}", text) for key, text in _settings_of(thing, numbers))


def new_facts() -> dict[str, str]:
    return {name: fact for name, fact in _facts.items() if is_chosen and _saved_facts.get(name) != fact}


def note_saved(facts: dict[str, str]) -> None:
    _saved_facts.update(facts)


def _number_steps(thing: Any) -> Iterator[Path]:
    """Where a function of the program's own, or a partial one, may have been given a number."""
    if _paths.is_own_function(thing):
        read, assigned = _paths.variables_in(thing.__code__)  # it may assign a count of its calls
        for how, names in (("cell", thing.__code__.co_freevars), ("global", read)):
            yield from (((how, name),) for name in names if name not in assigned)
        ordered, named = ("slot", "__defaults__"), ("slot", "__kwdefaults__")
    elif type(thing) is functools.partial and _paths.is_own_function(thing.func):
        ordered, named = ("slot", "args"), ("slot", "keywords")
    else:
        return
    count = len(cast(Any, _paths.take(thing, ordered)) or ())
    yield from ((ordered, ("index", index)) for index in range(count))
    yield from ((named, ("key", key)) for key in cast(Any, _paths.take(thing, named)) or ())


def _number_at(roots: Roots, path: Path) -> str | None:
    found = _paths.resolve(roots, path)
    return repr(found) if type(found) in (int, float) else None


def numbers_of(roots: Roots, path: Path, thing: object) -> Iterator[tuple[Path, str]]:
    for steps in _number_steps(thing):
        if (number := _number_at(roots, path + steps)) is not None:
            yield path + steps, number


def unchanged(roots: Roots, numbers: list[tuple[Path, str]]) -> list[tuple[Path, str]]:
    return [one for one in numbers if _number_at(roots, one[0]) == one[1]]


def difference(facts: dict[str, str], numbers: list[tuple[Path, str]], roots: Roots) -> str | None:
    for name, text in facts.items():
        if _facts.get(name) != text:
            return f"{name} was {text} at capture, and is now {_facts.get(name, 'not there')}"
    for path, text in numbers:
        if (number := _number_at(roots, path)) not in (text, None):
            return f"variable {_paths.describe(path)} was {text} at capture, and is now {number}"
    return None
