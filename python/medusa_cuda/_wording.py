"""Puts the config that `medusa_cuda.torch` declares into the user's words, when it is the cause of a miss."""

import functools
import json
import re
from collections.abc import Callable, Iterable

from medusa_cuda import _reporting
from medusa_cuda._reporting import Change, Miss

SETTING = "setting "
_MOST_NAMED = 3
_LONGEST_VALUE = 80


def shown(value: str | None) -> str | None:
    """Returns a config value as the user wrote it, or None if it is absent, a digest or too long to read."""
    if value is None or value.startswith("digest ") or len(value) > _LONGEST_VALUE:
        return None
    try:
        return str(json.loads(value)) if value.startswith('"') else value
    except ValueError:
        return value


def sentence(name: str, change: Change) -> str:
    was, now = shown(change.was), shown(change.now)
    if change.was is None:
        return f"{name} was not set at capture, and is now {now or 'set'}"
    if change.now is None:
        return f"{name} was {was or 'set'} at capture, and is now not set"
    if was is None or now is None or was == now:
        return f"{name} has changed since capture" + (f", to {now}" if now and not was else "")
    return f"{name} was {was} at capture, and is now {now}"


def of_change(change: Change) -> str:
    if change.key == "medusa_cuda format":
        return "the archive is from a release of medusa-cuda that saves stages in another form"
    if change.key == "arguments":
        return "the program's arguments have changed, and all count unless it calls medusa.configure"
    if change.key.startswith("source of "):
        verb = (
            "has changed"
            if change.was and change.now
            else "is used in only one of the capture and this start"
        )
        return f"the {change.key} {verb}"
    if change.key.startswith("version of "):
        return sentence(f"the {change.key}", change)
    if change.key == "PyTorch":  # its release with its commit, or why the package cannot use it
        was, now = (re.sub(r" \(\w+\)", "", str(one)) for one in change[1:])
        return f"PyTorch was {was} at capture, and is now {'another build' if now == was else now}"
    return sentence(change.key if change.key.startswith(SETTING) else f'config "{change.key}"', change)


def listed(sentences: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(sentences))
    more = len(distinct) - _MOST_NAMED
    rest = [f"and {more} more {'has' if more == 1 else 'have'} changed"] if more > 0 else []
    return "; ".join(distinct[:_MOST_NAMED] + rest)


def is_version(change: Change) -> bool:
    return change.key == "PyTorch" or change.key.startswith("version of ")


def of_miss(miss: Miss) -> str:
    """Versions come first, because a new version explains new sources and settings."""
    return listed(map(of_change, sorted(miss.changes, key=lambda one: not is_version(one)))) or miss.cause


chosen: Callable[[Miss], str] = of_miss  # a plugin puts its own here, which knows the engine's flags


@functools.cache
def install() -> None:
    _reporting.reword_misses(lambda miss: chosen(miss))
