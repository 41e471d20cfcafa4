"""Whether a plugin takes part in this start. Each check returns the reason why not, or None."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping

from medusa_cuda import api
from medusa_cuda.engines import patching

TRY_UNTESTED = "MEDUSA_TRY_UNTESTED"
_DECLINED = "MEDUSA_ENGINE_DECLINED"  # for the processes that the engine starts later
_STRICT_STATUS = 70


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def is_part_on(part: str) -> bool:
    """Returns false if MEDUSA_PLAN_OFF names this part of the start plan."""
    return not {word.strip() for word in os.environ.get("MEDUSA_PLAN_OFF", "").split(",")} & {part, "all"}


def is_wanted() -> bool:
    """Whether Medusa captures or restores this start, and no process of it has declined."""
    return _DECLINED not in os.environ and api.is_preloaded() and api.get_mode() != api.Mode.NORMAL


def has_declined() -> bool:
    return _DECLINED in os.environ


def untested(what: str) -> str | None:
    """For something that may well work, but that has not been run and that no capture proves."""
    if is_on(TRY_UNTESTED):
        return None
    return f"{what} has not been tested with Medusa. Set {TRY_UNTESTED}=1 to try it anyway"


def unprovable(what: str, cause: str) -> str | None:
    """Like `untested`, and says why capture's answers cannot prove it."""
    if is_on(TRY_UNTESTED):
        return None
    return (
        f"{what} has not been tested with Medusa, and a capture cannot prove it, since {cause}. "
        f"Set {TRY_UNTESTED}=1 to try it anyway"
    )


def untested_version(version: str, tested: Collection[str]) -> str | None:
    """A local label, as in 1.2.0+cu129, makes no difference."""
    if version.partition("+")[0] in tested:
        return None
    return untested(f"version {version} (unlike {', '.join(tested)})")


def missing_seam(seams: Mapping[str, Collection[str]]) -> str | None:
    """`seams` gives, for each "module:Class.member", the parameters that the plugin relies on."""
    for seam, parameters in seams.items():
        module, _, members = seam.partition(":")
        try:
            found = patching.find(seam)
            present = inspect.signature(found).parameters if parameters else {}
        except Exception as error:  # an import can raise anything
            return f"this version has no {module}.{members} ({error})"
        for parameter in parameters:
            if parameter not in present:
                return f"this version's {module}.{members} has no parameter {parameter}"
    return None


def reason_from(check: Callable[[], str | None]) -> str | None:
    """A check reads the engine's own objects. If that fails, the start must still go on."""
    try:
        return check()
    except Exception as error:
        return f"Medusa could not check this start ({error!r})"


def decline(engine: str, reason: str, *, is_speaker: bool = True) -> None:
    """Leaves the start to the engine. Of the processes that decide this by themselves, one is the speaker.

    A strict start ends here. So does a capture, which would otherwise wait for a stage until its timeout.
    """
    if has_declined():
        return
    os.environ[_DECLINED] = "1"
    if api.get_mode() == api.Mode.RECORD:
        api.stage_begin(engine)
        api.always_run(reason)
        api.stage_end()
        api.ready()
    elif is_on("MEDUSA_STRICT"):
        api.log(f"{engine} cannot be restored, which ends a strict start: {reason}.")
        os._exit(_STRICT_STATUS)
    if is_speaker:
        api.log(f"{engine} starts normally: {reason}.")
