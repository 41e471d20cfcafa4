"""SGLang's plugin, in the entry-point group sglang.srt.plugins. docs/sglang.md is the guide.

The source of a stage's callable is config. So any edit to _graphs.py or _kv_cache.py, even of a comment,
makes every existing archive miss.
"""

import multiprocessing
import sys

from medusa_cuda.engines import gate, timing
from medusa_cuda.sglang import _features, _seams


def register() -> None:
    """SGLang calls this in each of its processes. It does nothing unless Medusa captures or restores."""
    if not gate.is_wanted():
        return
    timing.note_start()
    _features.note_variables()
    is_launcher = multiprocessing.parent_process() is None
    if not is_launcher and _seams.SCHEDULER_MODULE not in sys.modules:
        return

    import sglang

    reason = gate.untested_version(sglang.__version__, _seams.TESTED_VERSIONS) or gate.missing_seam(
        _seams.IN_LAUNCHER if is_launcher else _seams.BEFORE_SCHEDULER
    )
    if reason is not None:
        gate.decline(_seams.ENGINE, reason)
    elif is_launcher:
        from medusa_cuda.sglang import _first_token

        _first_token.install()
    else:
        from medusa_cuda.sglang import _start

        _start.install()
