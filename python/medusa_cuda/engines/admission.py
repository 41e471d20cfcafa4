"""Admits what has never been run with Medusa, such as a new model or release, if its own capture proved it.

A plugin notes each such thing. A capture whose answers all ran saves the list of them. A later start takes
part only if all that it has noted is on its archive's list.
"""

import json

from medusa_cuda import _reporting, api
from medusa_cuda.engines import caches, causes, gate

_KEY = "plugin#proved"
_noted: list[str] = []


def untested(what: str) -> str | None:
    """Notes something that capture's answers can prove. It is an objection only to a capture with no check.

    `what` goes into the archive and into the log, and must be the same text in every start.
    """
    if api.get_mode() == api.Mode.RECORD and gate.is_on("MEDUSA_NO_CHECK"):
        return gate.untested(what)
    if what not in _noted:
        _noted.append(what)
    return None


def unproved(package: str) -> str | None:
    """Returns an objection if the archive lacks a proof. Call it once a CUDA context is current."""
    if not _noted or caches.is_new_archive() or api.get_mode() == api.Mode.CHECK:
        return None
    proved = json.loads(api.get_condition(_KEY) or "[]")
    lacking = next((what for what in _noted if what not in proved), None)
    if lacking is None or gate.is_on(gate.TRY_UNTESTED):
        return None
    # If there is no archive to ask, that is what the user has to put right.
    if (tally := _reporting.tally()).reason and tally.message:
        return gate.objection(tally.reason, tally.message)
    name = causes.current.named(lacking)
    cause = f"{name} has not been tested with Medusa, and no archive for this machine proves it"
    was = causes.current.version_at_capture(package)
    if was is not None and lacking.startswith("version ") and was not in lacking:
        cause += f": the capture had {package} {was}"
    return gate.objection("not_captured", cause)


def conditions(*, has_answered: bool, is_speaker: bool) -> dict[str, bytes | None]:
    """Returns what the last stage of a recording start must save."""
    is_lost = _noted and not has_answered and caches.is_new_archive() and not gate.is_on(gate.TRY_UNTESTED)
    if is_lost and is_speaker:
        api.log(f"warning: later starts will not restore, because no answers prove {_noted[0]}.")
    return {_KEY: json.dumps(_noted).encode() if has_answered else None}
