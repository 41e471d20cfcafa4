"""Names the cause of an engine's miss as its user knows it: a flag, a variable, a package or the model.

The library decides what differs. One changed flag changes many of an engine's settings, though, and an
archive holds most of those only as digests. So a capture also saves a description of itself, which is never
compared: the packages' versions, which flags were given, and the values that are safe to show.
"""

import enum
import json
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from medusa_cuda import _wording, api
from medusa_cuda._reporting import Change, Miss
from medusa_cuda.engines import identity, packages

_KEY = "plugin#description"
_NUMBER = r"-?\d+(\.\d+)?(e-?\d+)?"
_HARMLESS = re.compile(rf"{_NUMBER}|\[({_NUMBER}(, )?)*\]|[\w+-]{{1,19}}(\.[\w+-]{{1,19}}){{0,4}}")
_NEVER_SHOWN = re.compile(r"seed|salt", re.IGNORECASE)
_CAUSED_BY_NO_PACKAGE = ("out_of_memory", "range_taken", "gpu_changed", "driver_changed", "ranks_changed")


class Kind(enum.IntEnum):
    """A message names the kinds in this order."""

    PACKAGE = enum.auto()
    WEIGHTS = enum.auto()
    FLAG = enum.auto()
    VARIABLE = enum.auto()
    MODEL = enum.auto()  # an entry of its config.json
    PART_OF_FLAG = enum.auto()  # written as --flag.part
    OTHER = enum.auto()


class Origin(NamedTuple):
    """Where the user sets one of an engine's settings."""

    kind: Kind
    name: str
    is_free_form: bool = False  # its value could be anything, so it is never saved or shown

    @property
    def flag(self) -> str | None:
        return self.name.partition(".")[0] if self.kind in (Kind.FLAG, Kind.PART_OF_FLAG) else None


OriginOf = Callable[[str], Origin | None]


def flag(setting: str) -> Origin:
    return Origin(Kind.FLAG, "--" + setting.replace("_", "-"))


def _given_flags() -> set[str]:
    """A spawned process has its parent's arguments too."""
    words = (re.split(r"[=.]", word)[0].replace("_", "-") for word in sys.argv[1:] if word.startswith("--"))
    return {form for word in words for form in (word, word.replace("--no-", "--", 1))}


class Causes:
    """One process's wording. `origin_of` knows the engine's own settings."""

    def __init__(self, origin_of: OriginOf, variables: Collection[str] = ()) -> None:
        self._origin_of, self._variables = origin_of, variables
        self._settings: Mapping[str, str] = {}
        self._secrets: Collection[str] = ()
        self._archived = b"{}"

    def origin(self, setting: str) -> Origin:
        if setting == "weights":
            return Origin(Kind.WEIGHTS, setting, is_free_form=True)
        if identity.matches(setting, self._variables):
            return Origin(Kind.VARIABLE, f"environment variable {setting}", is_free_form=True)
        try:
            found = self._origin_of(setting)
        except Exception:  # it reads the engine's own tables, which another release may lack
            found = None
        return found or Origin(Kind.OTHER, f"setting {setting}", is_free_form=True)

    def named(self, what: str) -> str:
        """Takes "setting" or "setting=value", and returns it as a flag if it is one. Other text stays."""
        setting, _, value = what.partition("=")
        origin = self.origin(setting)
        if origin.kind in (Kind.OTHER, Kind.VARIABLE) or " " in setting:
            return what
        return origin.name if value in ("", "True") else f"{origin.name} {value}"

    def read_archive(self) -> None:
        """Call it once a CUDA context is current. From then on, misses are put in these words."""
        self._archived = api.get_condition(_KEY) or b"{}"
        _wording.chosen = self.of_miss

    def take_settings(self, settings: Mapping[str, str], secrets: Collection[str]) -> None:
        self._settings, self._secrets = settings, secrets

    def _value(self, setting: str) -> str | None:
        text = self._settings.get(setting)
        if text is None or self.origin(setting).is_free_form or not _HARMLESS.fullmatch(text):
            return None
        is_secret = identity.is_secret(setting) or _NEVER_SHOWN.search(setting) or text in self._secrets
        return None if is_secret else text

    def conditions(self) -> dict[str, bytes | None]:
        """Returns what the last stage of a recording start saves."""
        description = {
            "packages": packages.installed(),
            "flags": sorted(_given_flags() & {self.origin(one).flag for one in self._settings}),
            "values": {one: text for one in self._settings if (text := self._value(one)) is not None},
        }
        return {_KEY: json.dumps(description).encode()}

    def _at_capture(self, part: str) -> Any:
        """Returns None for an archive that has no description."""
        return json.loads(self._archived).get(part)

    def version_at_capture(self, package: str) -> str | None:
        return (self._at_capture("packages") or {}).get(package)

    def _sentence(self, change: Change, origin: Origin) -> str:
        if origin.kind == Kind.WEIGHTS:
            return "the model's weights are not those of the capture"
        setting = change.key.removeprefix(_wording.SETTING)
        was = change.was and (self._at_capture("values") or {}).get(setting, change.was)
        now = change.now and (self._value(setting) or change.now)
        flags = self._at_capture("flags")
        are_known = _wording.shown(was) and _wording.shown(now)
        if not are_known and flags is not None and (origin.flag in flags) != (origin.flag in _given_flags()):
            if origin.flag in flags:
                return f"{origin.flag} was given at capture, and is not now"
            return f"{origin.flag} is given now, and was not at capture"
        return _wording.sentence(origin.name, Change(change.key, was, now))

    def _of_changes(self, changes: list[Change]) -> str:
        """Names what the user has surely changed. Failing that, it names the flags whose values differ."""
        given = {*_given_flags(), *(self._at_capture("flags") or ())}
        found = []
        for one in changes:
            if one.key.startswith(_wording.SETTING):
                origin = self.origin(one.key.removeprefix(_wording.SETTING))
            else:
                origin = Origin(Kind.PACKAGE if _wording.is_version(one) else Kind.OTHER, "")
            if origin.kind == Kind.FLAG:
                rank = 0 if origin.flag in given else 1
            else:
                rank = 0 if origin.kind <= Kind.MODEL else 1 if origin.flag in given else 2
            found.append((rank, origin, one))
        best = min(rank for rank, _, _ in found)
        named = sorted(
            ((origin, one) for rank, origin, one in found if rank == best), key=lambda pair: pair[0]
        )
        # Another model, or another release of transformers, has many other entries in its config.
        if named[0][0].kind <= Kind.WEIGHTS:
            named = [(origin, one) for origin, one in named if origin.kind != Kind.MODEL]
        return _wording.listed(
            self._sentence(one, origin) if origin.name else _wording.of_change(one) for origin, one in named
        )

    def of_miss(self, miss: Miss) -> str:
        cause = self._of_changes(miss.changes) if miss.changes else miss.cause
        at_capture = self._at_capture("packages")
        if at_capture is None or miss.reason in _CAUSED_BY_NO_PACKAGE:
            return cause
        changed = packages.changed(at_capture)
        blamed = [one for one in changed if packages.has_file_named_in(one.key, cause)]
        # A changed setting says enough. For another cause, a new package is the likeliest explanation.
        suspects = blamed or ([] if miss.changes else changed)
        sentences = (
            f"package {one.key} was {one.was or 'not installed'} at capture, and is now {one.now or 'gone'}"
            for one in suspects
        )
        return f"{cause}; {'' if blamed else 'also, '}{_wording.listed(sentences)}" if suspects else cause


current = Causes(lambda _: None)  # `plugin.fits` makes the engine's
