"""Host values that already differ between the starts of one capture, such as a random name.

Capture's checking start finds them, the archive keeps their paths, and later starts do not compare them.
"""

import re

from medusa_cuda import api

_known: set[str] = set()


def covers(path: str, *, may_be_new: bool) -> bool:
    """Returns whether a difference at this path is noise, or lies inside a value that is.

    `may_be_new` must be false if a skipped stage could have caused the difference. Call it between stages.
    """
    holders = [path[: step.start()] for step in re.finditer(r"[.\[ (]", path)]
    if not _known.isdisjoint((*holders, path)):
        return True
    # A checking start makes noise of each name that it is asked about.
    is_checking = api.get_mode() == api.Mode.CHECK
    asked = [path] * may_be_new if is_checking else [*holders, path]
    found = next(filter(api.is_noise, filter(None, asked)), None)
    if found is not None:
        _known.add(found)
    return found is not None
