# shellcheck shell=bash
# Sets up a Python environment in which a stock CUDA build of PyTorch runs on the emulator.
# Source setup.sh first. docs/internals/testing.md describes the environment.

# PyPI's wheels hold only machine code. This build also holds PTX, for compute capability 12.0.
MEDUSA_TORCH_PACKAGES=('pytorch=2.10.0=cuda129*' python=3.13 pip)
MEDUSA_TORCH_STAND_INS=(libcuda.so.1 libcudart.so.12 libcudart.so.13 libcublas.so.12 libcublas.so.13
  libcublasLt.so.12 libcublasLt.so.13 libnccl.so.2 libnvidia-ml.so.1)

# Builds the stand-ins and the given targets. Call medusa_setup first.
medusa_build_stand_ins() { medusa_build emulator/all "$@"; }

medusa_install_torch() {
  medusa_say "Installing PyTorch into $1 (about 10 GB)"
  CONDA_OVERRIDE_CUDA=12.9 medusa_conda_create "$1" "${MEDUSA_TORCH_PACKAGES[@]}"
}

medusa_install_requirements() {
  medusa_say "Installing $2 into $1"
  "$1/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore --no-compile \
    --requirement "$2" "${@:3}" >&2 || medusa_die "pip could not install $2"
}

# medusa_setup_torch PREFIX [REQUIREMENTS [PIP OPTIONS...]]
# Makes PREFIX/bin/python, or brings it up to date, with the stand-ins of MEDUSA_BUILD_DIR. Any other conda
# environment at PREFIX is replaced.
medusa_setup_torch() {
  local prefix=$1 requirements=${2:-$MEDUSA_ROOT/scripts/lib/torch-requirements.txt} emulator library
  emulator=$(realpath -m "$MEDUSA_BUILD_DIR")/lib/medusa/emulator
  medusa_once "$prefix/conda-meta/medusa-packages" "${MEDUSA_TORCH_PACKAGES[*]}" medusa_install_torch "$prefix"
  medusa_once "$prefix/conda-meta/medusa-requirements" "$(cat "$requirements") ${*:3}" \
    medusa_install_requirements "$prefix" "$requirements" "${@:3}"

  # The interpreter's and PyTorch's run paths come before LD_LIBRARY_PATH, and lead here. This replaces
  # links, and never writes to a file, which conda shares with other environments.
  for library in "${MEDUSA_TORCH_STAND_INS[@]}"; do
    ln -sfn "$emulator/$library" "$prefix/lib/$library"
  done
  # The wrapper makes NVRTC keep the PTX in its machine code. Kernels that were cached for a GPU lack it.
  ln -sfn "$(cd "$prefix/lib" && echo libnvrtc.so.12.*)" "$prefix/lib/libnvrtc-nvidia.so.12"
  ln -sfn "$emulator/wrappers/libnvrtc.so.12" "$prefix/lib/libnvrtc.so.12"
  mkdir -p "$prefix/kernel-cache"
  # Only what is imported gets compiled, once, even where PYTHONDONTWRITEBYTECODE is set.
  cat >"$prefix/lib/python3.13/site-packages/medusa-emulator.pth" <<END
$MEDUSA_ROOT/python
import os; os.environ.setdefault("MEDUSA_EMULATOR_COMPUTE_CAPABILITY", "12.0")
import os, sys; os.environ.setdefault("PYTORCH_KERNEL_CACHE_PATH", sys.prefix + "/kernel-cache")
import sys; sys.pycache_prefix = sys.prefix + "/bytecode"; sys.dont_write_bytecode = False
END
}
