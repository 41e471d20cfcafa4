# shellcheck shell=bash
# `scripts/bench plan`: installs the engines that it times, and runs benchmarks/plan. Source setup.sh first.

# shellcheck source=scripts/lib/torch.sh
source "$MEDUSA_ROOT/scripts/lib/torch.sh"

MEDUSA_LLAMA_PACKAGE='llama.cpp=8646=cpu*'
MEDUSA_PLAN_PACKAGES=(ctranslate2==4.9.5 gguf==0.19.0)

medusa_install_cpu_engines() {
  local engines=$1
  command -v micromamba >/dev/null || medusa_die "llama.cpp comes from conda-forge, which needs micromamba on PATH"
  medusa_say "Installing llama.cpp, CTranslate2 and a model for each into $engines (about 3 GB)"
  rm -rf "$engines"
  micromamba create --quiet --yes --prefix "$engines/llama" --override-channels --channel conda-forge \
    "$MEDUSA_LLAMA_PACKAGE" >&2
  python3 -m venv "$engines/venv"
  "$engines/venv/bin/python" -m pip install --quiet --disable-pip-version-check "${MEDUSA_PLAN_PACKAGES[@]}" >&2
  "$engines/venv/bin/python" "$MEDUSA_ROOT/benchmarks/plan/models.py" "$engines/models" >&2
}

medusa_bench_plan() {
  local engines=$MEDUSA_TOOLS_DIR/cpu-engines
  local measure=(python3 "$MEDUSA_ROOT/benchmarks/plan/measure.py" --build "$MEDUSA_BUILD_DIR" --engines "$engines")
  if [[ ${1:-} =~ ^(-h|--help)$ ]]; then exec "${measure[@]}" --help; fi
  medusa_setup
  medusa_build medusa_cli medusa bench_slow_storage
  medusa_once "$engines/installed" "$MEDUSA_LLAMA_PACKAGE ${MEDUSA_PLAN_PACKAGES[*]}" medusa_install_cpu_engines "$engines"
  unset LD_PRELOAD
  exec "${measure[@]}" "$@"
}
