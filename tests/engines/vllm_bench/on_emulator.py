"""The variables with which vLLM runs on the emulator, for the tests and for scripts/demo-vllm."""

import os
import sys

VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_USE_LAYERNAME": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "TRITON_LIBCUDA_PATH": f"{sys.prefix}/lib",
    "TRITON_PTXAS_BLACKWELL_PATH": f"{sys.prefix}/bin/ptxas",
    "MEDUSA_EMULATOR_PTX_DIRECTORY": os.environ.get("MEDUSA_TEST_RELEASE", sys.prefix) + "/vllm-ptx",
}
