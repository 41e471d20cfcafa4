"""SGLang's `tensor_cache` keeps a function's last few results, for as long as it is given the same tensors.

The warm-ups of a recurrent layer add the results for their dummy batch, which no later call can ask for. That
would count as state which escapes from the stage, so the caches are put back as they were.
"""

import contextlib
import sys
import types
from collections.abc import Iterator, Sequence


def find() -> list[types.CellType]:
    """Returns the variables that hold those caches, in the modules that have been imported."""
    modules = [one for name, one in list(sys.modules.items()) if name.startswith("sglang.kernels.")]
    functions = {
        one for module in modules for one in vars(module).values() if type(one) is types.FunctionType
    }
    cached = (
        one for one in functions if one.__code__.co_name == "wrapper" and "tensor_cache" in one.__globals__
    )
    return [cell for one in cached for cell in one.__closure__ or () if type(cell.cell_contents) is list]


@contextlib.contextmanager
def put_back(caches: Sequence[types.CellType]) -> Iterator[None]:
    """Use it only for a breakable graph, whose recurrent layers run between its segments."""
    earlier = [list(one.cell_contents) for one in caches]
    try:
        yield
    finally:
        for one, entries in zip(caches, earlier, strict=True):
            one.cell_contents = entries
