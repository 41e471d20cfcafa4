"""SGLang's plugin, in the entry-point group sglang.srt.plugins. docs/internals/sglang.md describes it."""

import multiprocessing
import sys

from medusa_cuda.engines import plugin
from medusa_cuda.sglang import _config, _features, _seams


def register() -> None:
    """SGLang calls this in each of its processes. It does nothing unless Medusa captures or restores."""
    if not plugin.is_wanted():
        return
    _features.note_variables()
    if multiprocessing.parent_process() is None:
        if plugin.fits(_config.ENGINE, _seams.IN_LAUNCHER):
            from medusa_cuda.sglang import _first_token, _warm_up

            _first_token.install()
            _warm_up.install()
    elif _seams.SCHEDULER_MODULE in sys.modules and plugin.fits(_config.ENGINE, _seams.BEFORE_SCHEDULER):
        from medusa_cuda.sglang import _start

        _start.install()
