"""Python imports this as it starts, because the `medusa` command puts this folder first on PYTHONPATH.

It takes the folder off sys.path again, runs the sitecustomize module that it hides, if there is one, and then
begins the start plan. Any Python may import it, so only the package beside it needs version 3.10.
"""

import os
import sys

_is_supported = sys.hexversion >= 0x030A0000 and sys.implementation.name == "cpython"
if _is_supported:
    import _medusa_startup

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)  # Python 2 would clear the variables of a module that nothing refers to
try:
    __import__(__name__)  # if there is none, Python ignores the error, as it does without Medusa
finally:
    if _is_supported:
        _medusa_startup.begin()
