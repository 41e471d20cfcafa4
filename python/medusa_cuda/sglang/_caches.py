"""Where SGLang keeps what it compiles, and the variables that move those caches."""

import os

from medusa_cuda.engines import caches
from medusa_cuda.sglang import _seams


def find() -> caches.Caches:
    """SGLang's own folder holds the others unless the user has moved them. It is named last, because a file
    is packed under the first cache that holds it."""
    folders = caches.compiler_folders() | {
        "jit": str(_seams.find(_seams.KERNEL_CACHE)()),
        "sglang": os.path.expanduser(_seams.find(_seams.VARIABLES).SGLANG_CACHE_DIR.get()),
    }
    # The kernels that SGLang compiles with nvcc do not follow SGLANG_CACHE_DIR.
    return caches.Caches(folders, {"jit": "SGLANG_JIT_CACHE_DIR", "sglang": "SGLANG_CACHE_DIR"})
