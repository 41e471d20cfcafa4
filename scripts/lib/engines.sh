# shellcheck shell=bash
# Runs a stock engine's tests on the emulator. Source setup.sh and torch.sh first.
# engines-NAME.sh defines medusa_setup_NAME PREFIX, which makes PREFIX/bin/python with the engine in it.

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

# medusa_test_engines [vllm | sglang] [parts | pod | matrix] [PYTEST OPTIONS...]
medusa_test_engines() {
  local engine engines=(vllm sglang) status=0
  if [[ ${1:-} == vllm || ${1:-} == sglang ]]; then engines=("$1") && shift; fi
  case ${1:-} in
    parts) set -- -k 'test_shared or test_start_plan or test_vllm_settings or test_sglang_parts' "${@:2}" ;;
    matrix) export MEDUSA_TEST_MATRIX=1 && engines=(vllm) && set -- -k test_vllm_matrix "${@:2}" ;;
    pod) export MEDUSA_TEST_PODS=1 && set -- -k 'test_vllm_pods and qwen3' "${@:2}" ;;
  esac
  for engine in "${engines[@]}"; do
    medusa_prepare_engine "$engine"
    cd "$MEDUSA_ROOT" || exit
    "$MEDUSA_BUILD_DIR/$engine/bin/python" -m pytest \
      --override-ini testpaths="tests/engines/test_$engine*.py tests/engines/test_shared.py tests/engines/test_start_plan.py" \
      --override-ini cache_dir="$MEDUSA_BUILD_DIR/pytest-cache" "$@" || status=$?
  done
  exit "$status"
}
