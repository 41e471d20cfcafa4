"""The variables with which a start has FlashInfer. `medusa_setup_flashinfer` in scripts/lib installs it.

It is not in the engines' environments, since its presence changes their default backends.
"""

import os
import sys
from pathlib import Path

OVERLAY = Path(os.environ.get("MEDUSA_TEST_RELEASE", sys.prefix), "overlays/flashinfer")
VARIABLES = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(OVERLAY), os.environ.get("PYTHONPATH")])),
    "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",  # for ninja
    "CUDA_HOME": f"{sys.prefix}/toolkit",
    "FLASHINFER_NVCC": Path(__file__).with_name("nvcc-to-ptx"),
    # FlashInfer would download kernels from NVIDIA's server, and vLLM would ask whether that is reachable.
    "FLASHINFER_NO_DOWNLOAD": 1,
    "FLASHINFER_CUBINS_REPOSITORY": "file:///dev/null",
    "MAX_JOBS": os.environ.get("MEDUSA_JOBS"),
}
# FlashInfer builds its all-reduce only for 9.0 and 10.0. That takes minutes, so the result is kept.
ALL_REDUCE = VARIABLES | {
    "MEDUSA_EMULATOR_QUIRKS": "multicast,plain-multicast-stores",
    "FLASHINFER_CUDA_ARCH_LIST": "9.0",
    "FLASHINFER_WORKSPACE_BASE": OVERLAY.with_name("flashinfer-kernels"),
}
