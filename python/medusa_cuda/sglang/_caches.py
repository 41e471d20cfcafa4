"""Where SGLang keeps what it compiles, and how a start comes to use the archive's copy of it."""

import os

from medusa_cuda import api
from medusa_cuda.engines import caches, patching
from medusa_cuda.sglang import _seams


def find() -> caches.Caches:
    """SGLang's own folder holds the others unless the user has moved them. It is named last, because a file
    is packed under the first cache that holds it."""
    folders = caches.compiler_folders() | {
        "jit": str(patching.find(_seams.KERNEL_CACHE)()),
        "sglang": os.path.expanduser(patching.find(_seams.VARIABLES).SGLANG_CACHE_DIR.get()),
    }
    # The kernels that SGLang compiles with nvcc do not follow SGLANG_CACHE_DIR.
    return caches.Caches(folders, {"jit": "SGLANG_JIT_CACHE_DIR", "sglang": "SGLANG_CACHE_DIR"})


def _reload_triton_helper() -> None:
    """Has Triton load its helper library, cuda_utils, from the file that is in its cache now.

    SGLang's imports make Triton build and load that library before any plugin can watch or unpack a cache.
    Stages depend on it because it loads their kernels, and no two builds of it are equal. Loading it again
    shows a capture that the file is in use, and gives a restored start the capture's build.
    """
    import triton

    helper = triton.runtime.driver.active.utils
    with triton.knobs.cache.scope():
        # For a path that it has seen, the dynamic loader returns the old library without opening the file.
        triton.knobs.cache.dir = os.path.join(triton.knobs.cache.dir, os.curdir)
        helper.__init__()


def use_carried_triton_helper() -> None:
    """Call it in every start, once the caches are restored."""
    try:
        _reload_triton_helper()
    except Exception as error:  # another release of Triton can raise anything
        api.log(f"Triton's helper library is not taken from the archive, so a new pod may miss: {error!r}")
