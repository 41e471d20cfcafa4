# shellcheck shell=bash
# Installs what the build needs and builds. Sourced by the scripts in the folder above.
# Debian packages go into the system; all else goes under the build folder.

MEDUSA_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
MEDUSA_BUILD_DIR=${MEDUSA_BUILD_DIR:-$MEDUSA_ROOT/build}
# One place for the toolkit and the linters, however many build folders there are.
MEDUSA_TOOLS_DIR=${MEDUSA_TOOLS_DIR:-$MEDUSA_ROOT/build/tools}
MEDUSA_PYTHON=$MEDUSA_TOOLS_DIR/venv/bin/python
MEDUSA_JOBS=${MEDUSA_JOBS:-$(nproc)}
MEDUSA_CMAKE_OPTIONS=()

medusa_say() { printf '== %s\n' "$*" >&2; }

medusa_die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

medusa_apt() {
  local package missing=() sudo=()
  if ! command -v dpkg-query >/dev/null; then
    medusa_say "This is not Debian or Ubuntu, so install the equivalents of these yourself: $*"
    return
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || medusa_die "install these as root, then try again: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  medusa_say "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq || medusa_say "Some package lists could not be updated; carrying on"
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    "${missing[@]}" >/dev/null
}

medusa_pip() {
  [[ -x $MEDUSA_PYTHON ]] || python3 -m venv "$MEDUSA_TOOLS_DIR/venv"
  "$MEDUSA_PYTHON" -m pip install --quiet --disable-pip-version-check "$@"
}

# Runs the command after $1 and $2 unless the file $1 says that it has been run for the text $2.
medusa_once() {
  local stamp=$1 wanted=$2
  shift 2
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  "$@"
  printf '%s\n' "$wanted" >"$stamp"
}

# medusa_venv PREFIX REQUIREMENTS
# Makes a virtual environment for one script, or brings it up to date.
medusa_venv() {
  [[ -x $1/bin/pip ]] || python3 -m venv "$1"
  medusa_once "$1/medusa-requirements" "$(<"$2")" \
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check --requirement "$2"
}

# medusa_conda_create PREFIX PACKAGE...
# Makes an environment of conda-forge's packages. Any other conda environment at PREFIX is replaced.
medusa_conda_create() {
  local prefix=$1
  shift
  command -v micromamba >/dev/null || medusa_die "conda-forge's packages ($*) need micromamba." \
    "It is one file: put it on PATH as https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html says"
  [[ ! -e $prefix || -d $prefix/conda-meta ]] || medusa_die "$prefix exists, and is not a conda environment"
  rm -rf "$prefix"
  micromamba create --quiet --yes --no-pyc --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 ||
    medusa_die "micromamba could not install $*"
}

# Whether $1 is the nvcc of a toolkit that has all that Medusa compiles against.
medusa_toolkit_will_do() {
  [[ -x $1 ]] || return 1
  local major
  major=$("$1" --version | sed -n 's/.*release \([0-9]*\)\..*/\1/p')
  ((${major:-0} >= 13)) && [[ -f $(dirname "$(readlink -f "$1")")/../include/cublas_v2.h ]]
}

# Sets MEDUSA_NVCC. NVIDIA's own wheels need no root and no driver, and are the same on every distribution.
medusa_setup_cuda() {
  local wheels=$MEDUSA_TOOLS_DIR/cuda
  for MEDUSA_NVCC in "$wheels/nvidia/cu13/bin/nvcc" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" "$(command -v nvcc)"; do
    if medusa_toolkit_will_do "$MEDUSA_NVCC"; then return; fi
  done
  medusa_say "Installing the CUDA 13.0 toolkit into $wheels (about 1 GB)"
  medusa_pip --upgrade --target "$wheels" 'cuda-toolkit[nvcc,crt,nvvm,cudart,cccl,culibos,cublas]==13.0.*'
  ln -sfn lib "$wheels/nvidia/cu13/lib64"
  MEDUSA_NVCC=$wheels/nvidia/cu13/bin/nvcc
  medusa_toolkit_will_do "$MEDUSA_NVCC" || medusa_die "the toolkit in $wheels does not work; remove it and try again"
}

# Sets MEDUSA_NCCL_ROOT, a folder that holds include/nccl.h.
medusa_setup_nccl() {
  local wheel=$MEDUSA_TOOLS_DIR/nccl
  for MEDUSA_NCCL_ROOT in "$wheel/nvidia/nccl" "$(dirname "$(readlink -f "$MEDUSA_NVCC")")/.." /usr; do
    if grep -qs ncclAlltoAll "$MEDUSA_NCCL_ROOT/include/nccl.h"; then return; fi
  done
  medusa_say "Installing NCCL into $wheel"
  medusa_pip --upgrade --no-deps --target "$wheel" 'nvidia-nccl-cu13==2.28.*'
  MEDUSA_NCCL_ROOT=$wheel/nvidia/nccl
}

medusa_setup() {
  local packages
  [[ $(uname -sm) == "Linux x86_64" ]] || medusa_die "Medusa runs on Linux on x86-64, and this is $(uname -sm)"
  mapfile -t packages <"$MEDUSA_ROOT/scripts/packages.txt"
  medusa_apt "${packages[@]}"
  medusa_setup_cuda
  medusa_setup_nccl
}

# Builds the given targets, or everything. Call medusa_setup first.
medusa_build() {
  medusa_say "Building in $MEDUSA_BUILD_DIR"
  cmake -S "$MEDUSA_ROOT" -B "$MEDUSA_BUILD_DIR" -G Ninja --log-level=WARNING -DMEDUSA_NVCC="$MEDUSA_NVCC" \
    -DMEDUSA_NCCL_ROOT="$MEDUSA_NCCL_ROOT" "${MEDUSA_CMAKE_OPTIONS[@]}" >/dev/null
  ninja -C "$MEDUSA_BUILD_DIR" -j "$MEDUSA_JOBS" "$@" >&2
}
