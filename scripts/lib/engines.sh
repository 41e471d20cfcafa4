# shellcheck shell=bash
# Runs a stock engine's tests on the emulator. Source setup.sh and torch.sh first.
# engines-NAME.sh defines medusa_setup_NAME PREFIX, which makes PREFIX/bin/python with the engine in it.

# What FlashInfer imports beyond the packages of both engines' environments.
MEDUSA_FLASHINFER_NEEDS=(portalocker==4.5.0 tabulate==0.10.0)
MEDUSA_RAY=(ray==2.61.0 msgpack==1.2.4)

# Declares the entry points of pyproject.toml in the environment $1, as installing the wheel would.
medusa_declare_plugins() {
  "$1/bin/python" - "$MEDUSA_ROOT/pyproject.toml" <<'END'
import pathlib, sys, sysconfig, tomllib

groups = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]["entry-points"]
folder = pathlib.Path(sysconfig.get_path("purelib"), "medusa_cuda-0.dist-info")
folder.mkdir(exist_ok=True)
(folder / "METADATA").write_text("Metadata-Version: 2.1\nName: medusa-cuda\nVersion: 0\n")
lines = (f"[{group}]\n{name} = {target}\n" for group, table in groups.items() for name, target in table.items())
(folder / "entry_points.txt").write_text("".join(lines))
END
}

# Builds Medusa, and makes the environment of the engine $1 in the build folder.
medusa_prepare_engine() {
  MEDUSA_BUILD_DIR=$(realpath -m "$MEDUSA_BUILD_DIR")
  export MEDUSA_BUILD_DIR
  medusa_build_stand_ins medusa medusa_cli
  # shellcheck source=/dev/null
  source "$MEDUSA_ROOT/scripts/lib/engines-$1.sh"
  "medusa_setup_$1" "$MEDUSA_BUILD_DIR/$1"
  medusa_declare_plugins "$MEDUSA_BUILD_DIR/$1"
  # SGLang and FlashInfer compile kernels as they start.
  ln -sfn "$(dirname "$(readlink -f "$MEDUSA_NVCC")")/.." "$MEDUSA_BUILD_DIR/$1/toolkit"
}

# medusa_bench_engines [vllm | sglang] [OPTIONS...]
medusa_bench_engines() {
  local engine engines=(vllm sglang)
  if [[ ${1:-} == vllm || ${1:-} == sglang ]]; then engines=("$1") && shift; fi
  for engine in "${engines[@]}"; do
    medusa_prepare_engine "$engine"
    "$MEDUSA_BUILD_DIR/$engine/bin/python" "$MEDUSA_ROOT/tests/engines/start_times.py" "$engine" "$@"
  done
  exit
}

# medusa_install_overlay ENGINE FOLDER REQUIREMENT...
# An overlay is a folder of packages that lies over the engine's environment in the starts that have it on PYTHONPATH.
medusa_install_overlay() {
  medusa_say "Installing ${*:3} into $2"
  "$MEDUSA_BUILD_DIR/$1/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
    --no-compile --no-deps --upgrade --target "$2" "${@:3}" >&2 || medusa_die "pip could not install ${*:3}"
}

# Installs the release $2 of the engine $1 into the overlay $3.
medusa_install_release() {
  medusa_install_overlay "$1" "$3" "$1==$2"
  if [[ $1 == vllm ]]; then medusa_complete_vllm_release "$MEDUSA_BUILD_DIR/$1" "$3" "$2"; fi
}

# medusa_setup_flashinfer ENGINE [RELEASE'S OVERLAY]
# Installs the FlashInfer that the release pins into `overlays/flashinfer`, under the release's overlay or else under
# the engine's environment. tests/engines/flashinfer_bench.py has the variables with which a start uses it.
medusa_setup_flashinfer() {
  local prefix=$MEDUSA_BUILD_DIR/$1 version
  version=$(sed -n 's/^Requires-Dist: flashinfer.python[^=]*==\([^ ;]*\).*/\1/p' \
    "${2:-$prefix/lib/python3.13/site-packages}/$1"-[0-9]*.dist-info/METADATA)
  [[ -n $version ]] || medusa_die "this release of $1 pins no release of FlashInfer"
  local folder=${2:-$prefix}/overlays/flashinfer packages=("flashinfer-python==$version" "${MEDUSA_FLASHINFER_NEEDS[@]}")
  medusa_once "$folder/medusa-installed" "${packages[*]}" medusa_install_overlay "$1" "$folder" "${packages[@]}"
}

# Installs Ray into `overlays/ray` under vLLM's environment, since vLLM behaves otherwise if it can import it.
medusa_setup_ray() {
  local folder=$MEDUSA_BUILD_DIR/vllm/overlays/ray
  medusa_once "$folder/medusa-installed" "${MEDUSA_RAY[*]}" medusa_install_overlay vllm "$folder" "${MEDUSA_RAY[@]}"
}

# medusa_pytest_engine ENGINE [PYTEST OPTIONS...]
medusa_pytest_engine() {
  local shared=(tests/engines/test_{shared,shared_reporting,start_plan,matrix_table,flashinfer_libraries}.py)
  "$MEDUSA_BUILD_DIR/$1/bin/python" -m pytest \
    --override-ini testpaths="tests/engines/test_$1*.py ${shared[*]}" \
    --override-ini cache_dir="$MEDUSA_BUILD_DIR/pytest-cache" "${@:2}"
}

# Runs the matrix of the engine $1 on each of its releases, and rewrites the table in the docs.
medusa_test_matrix() {
  local engine=$1 release folder status=0
  local -n releases=MEDUSA_${engine^^}_OTHER_RELEASES
  set -- "$engine" "tests/engines/test_${engine}_matrix"*.py "${@:2}"
  mkdir -p "$MEDUSA_TEST_MATRIX" "$MEDUSA_BUILD_DIR/$engine/tmp"
  medusa_setup_flashinfer "$engine"
  if [[ $engine == vllm ]]; then medusa_setup_ray; fi
  medusa_pytest_engine "$@" || status=$?
  for release in "${releases[@]}"; do
    folder=$MEDUSA_BUILD_DIR/$engine/releases/$release
    medusa_once "$folder/medusa-installed" "$release" medusa_install_release "$engine" "$release" "$folder"
    medusa_setup_flashinfer "$engine" "$folder"
    MEDUSA_TEST_RELEASE=$folder PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} medusa_pytest_engine "$@" || status=$?
  done
  "$MEDUSA_BUILD_DIR/$engine/bin/python" tests/engines/matrix.py "$MEDUSA_TEST_MATRIX" docs/deploy/models.md || status=$?
  return "$status"
}

# medusa_test_engines [vllm | sglang] [parts | pod | matrix] [PYTEST OPTIONS...]
medusa_test_engines() {
  local engine engines=(vllm sglang) run=medusa_pytest_engine status=0
  if [[ ${1:-} == vllm || ${1:-} == sglang ]]; then engines=("$1") && shift; fi
  case ${1:-} in
    parts) set -- -k 'test_shared or test_start_plan or test_matrix_table or test_flashinfer_libraries or test_vllm_settings or test_sglang_parts' "${@:2}" ;;
    pod) export MEDUSA_TEST_PODS=1 && set -- -k 'test_vllm_pods and qwen3' "${@:2}" ;;
    matrix)
      MEDUSA_TEST_MATRIX=$(realpath -m "$MEDUSA_BUILD_DIR")/matrix
      export MEDUSA_TEST_MATRIX && run=medusa_test_matrix && shift
      ;;
  esac
  for engine in "${engines[@]}"; do
    medusa_prepare_engine "$engine"
    cd "$MEDUSA_ROOT" || exit
    "$run" "$engine" "$@" || status=$?
  done
  exit "$status"
}
