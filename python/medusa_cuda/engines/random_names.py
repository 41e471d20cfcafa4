"""Settings to which an engine gives a new random text in every start, such as the name of a shared buffer.

A plugin lists those that it knows. Capture's checking start finds any other, as it finds noise among the
model's values, so a release that adds one needs no new Medusa. Only a part that looks random may differ.
"""

import json
import re
from collections.abc import Mapping

from medusa_cuda import api
from medusa_cuda.engines import caches
from medusa_cuda.torch import _config, _noise

_KEY = "plugin#settings"
# A UUID, a long hexadecimal number, or a long run of capitals, small letters and digits as in Base64.
_RANDOM = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{16,}"
    r"|(?=[\w-]*[A-Z])(?=[\w-]*[a-z])(?=[\w-]*\d)[\w-]{20,}"
)


def leave_out(settings: Mapping[str, str]) -> dict[str, bytes | None]:
    """Makes each such setting match the archive's. Returns what the last stage of a recording start saves."""
    saved = {} if caches.is_new_archive() else json.loads(api.get_condition(_KEY) or "{}")
    digests = {}
    for name, text in settings.items():
        if not _RANDOM.search(text):
            continue
        shown, whole, rest = (
            _config.shown(name),
            _config.digest_of(text),
            _config.digest_of(_RANDOM.sub("", text)),
        )
        digests[shown] = whole, rest
        was, rest_was = saved.get(shown, (whole, rest))
        if (
            was != whole
            and rest_was == rest
            and _noise.covers(f"setting:{shown}", is_in_both=True, may_be_new=True)
        ):
            _config.archived_digests[f"setting {name}"] = was
    return {_KEY: json.dumps(digests).encode()}
