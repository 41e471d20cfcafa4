"""Settings to which an engine gives a new random text in every start, such as the name of a shared buffer.

A plugin lists those that it knows. Capture's checking start finds any other, as it finds noise among the
model's values, so a release that adds one needs no new Medusa. A number or a switch is never taken for one.
"""

import json
import re
from collections.abc import Mapping

from medusa_cuda import api
from medusa_cuda.engines import caches
from medusa_cuda.torch import _config, _noise

_KEY = "plugin#settings"
_NAME = re.compile(r"(?=.*[A-Za-z]{2})\S{8,}")


def leave_out(settings: Mapping[str, str]) -> dict[str, bytes | None]:
    """Makes each such setting match the archive's. Returns what the last stage of a recording start saves."""
    names = {_config.shown(name): name for name, text in settings.items() if _NAME.fullmatch(text)}
    digests = {shown: _config.digest_of(settings[name]) for shown, name in names.items()}
    saved = {} if caches.is_new_archive() else json.loads(api.get_condition(_KEY) or "{}")
    for shown, was in saved.items():
        if digests.get(shown, was) != was and _noise.covers(
            f"setting:{shown}", is_in_both=True, may_be_new=True
        ):
            _config.archived_digests[f"setting {names[shown]}"] = was
    return {_KEY: json.dumps(digests).encode()}
