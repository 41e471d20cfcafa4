"""Host values that already differ between the starts of one capture, such as a random name.

Capture's checking start finds them, the archive keeps their paths, and later starts do not compare them.
"""

import re

from medusa_cuda import api

_KEYS = " (its keys)"

_known: set[str] = set()


def covers(path: str, *, is_in_both: bool, may_be_new: bool) -> bool:
    """Returns whether a difference at this path is noise, or lies inside a value that is.

    `is_in_both` is false if only one of the two starts has the path. `may_be_new` must be false if a skipped
    stage could have caused the difference. Call it between stages.
    """
    holders = [path[: step.start()] for step in re.finditer(r"[.\[ ]|\(\)", path) if step.start()]
    # Random keys are new in every start, so the noise is named after their container.
    containers = [one + _KEYS for one in holders if not is_in_both and path[len(one)] == "["]
    names = [*holders, *containers, path]
    if not _known.isdisjoint(names):
        return True
    if api.get_mode() == api.Mode.CHECK:  # a checking start records each name that `is_noise` gets as noise
        names = [containers[-1] if containers and path.endswith("]") else path] if may_be_new else []
    found = next(filter(api.is_noise, names), None)
    if found is not None:
        _known.add(found)
    return found is not None
