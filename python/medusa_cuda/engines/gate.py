"""Whether a plugin takes part in this start. Each check returns the reason why not, or None."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping

from medusa_cuda import _reporting, api
from medusa_cuda.engines import causes, metrics, patching

TRY_UNTESTED = "MEDUSA_TRY_UNTESTED"
_DECLINED = "MEDUSA_ENGINE_DECLINED"  # holds the reason, for the processes that the engine starts later
_STRICT_STATUS = 70
# Why a plugin declines, with the remedies. Reports and metrics use these names, so they never change.
REMEDIES = {
    "unsupported": "Do without that to have starts restored, or run the engine without Medusa",
    "unsupported_version": "Upgrade Medusa, or install a release of the engine that this one supports",
    "untested": f"Set {TRY_UNTESTED}=1 to try it anyway",
    "not_captured": f"Run `medusa capture` with this command, or set {TRY_UNTESTED}=1 to try it anyway",
    "weights_unknown": "Load the model from a folder of weight files that this user can read",
    "check_failed": "Upgrade Medusa, and report this to its authors if it stays",
}


class Objection(str):
    """The message of a check, with its remedy. A check that returns a plain string means "unsupported"."""

    reason: str
    cause: str  # the message without the remedy


def objection(reason: str, cause: str) -> Objection:
    """`reason` is one of REMEDIES, or that of a miss, whose message has its remedy already."""
    made = Objection(f"{cause}. {REMEDIES[reason]}" if reason in REMEDIES else cause.removesuffix("."))
    made.reason, made.cause = reason, cause
    return made


def other_version(cause: str) -> Objection:
    return objection("unsupported_version", cause)


def unknown_weights(cause: str) -> Objection:
    return objection("weights_unknown", cause)


def failed_check(cause: str) -> Objection:
    return objection("check_failed", cause)


def with_flag(setting: str, feature: str, cause: str) -> tuple[str, str]:
    """Adds to a feature's name the flag that turns it on."""
    return f"{feature} ({causes.current.named(setting)})", cause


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


def follow_decline() -> None:
    """For a process that starts after another has declined, which may have had no folder for metrics."""
    _reporting.decline(None)
    metrics.publish_outcome(os.environ[_DECLINED])


def untested(what: str) -> str | None:
    """For something that may well work, but that has not been run and that no capture proves."""
    if is_on(TRY_UNTESTED):
        return None
    return objection("untested", f"{causes.current.named(what)} has not been tested with Medusa")


def unprovable(what: str, cause: str) -> str | None:
    """Like `untested`, and says why capture's answers cannot prove it."""
    if is_on(TRY_UNTESTED):
        return None
    name = causes.current.named(what)
    return objection(
        "untested", f"{name} has not been tested with Medusa, and a capture cannot prove it, since {cause}"
    )


def untested_version(version: str, tested: Collection[str]) -> str | None:
    """A local label, as in 1.2.0+cu129, makes no difference."""
    if version.partition("+")[0] in tested:
        return None
    return untested(f"version {version} (unlike {', '.join(tested)})")


def missing_seam(seams: Mapping[str, Collection[str]]) -> Objection | None:
    """`seams` gives, for each "module:Class.member", the parameters that the plugin relies on."""
    for seam, parameters in seams.items():
        module, _, members = seam.partition(":")
        try:
            found = patching.find(seam)
            present = inspect.signature(found).parameters if parameters else {}
        except Exception as error:  # an import can raise anything
            return other_version(f"this version has no {module}.{members} ({error})")
        for parameter in parameters:
            if parameter not in present:
                return other_version(f"this version's {module}.{members} has no parameter {parameter}")
    return None


def reason_from(check: Callable[[], str | None]) -> str | None:
    """A check reads the engine's own objects. If that fails, the start must still go on."""
    try:
        return check()
    except Exception as error:
        return failed_check(f"Medusa could not check this start ({error!r})")


def decline(engine: str, reason: str, *, is_speaker: bool = True) -> None:
    """Leaves the start to the engine. Of the processes that decide this by themselves, one is the speaker.

    A strict start ends here. So does a capture, which would otherwise wait for a stage until its timeout.
    """
    if has_declined():
        return
    if not isinstance(reason, Objection):
        reason = objection("unsupported", reason)
    os.environ[_DECLINED] = reason.reason
    _reporting.decline(reason.reason, f"{reason}.")
    metrics.publish_outcome(reason.reason)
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
