# shellcheck shell=bash
# Sets up SGLang's own wheel over the PyTorch that runs on the emulator. docs/internals/benches.md describes the bench.

# The matrix also runs on these, from PREFIX/releases/VERSION.
# shellcheck disable=SC2034
MEDUSA_SGLANG_OTHER_RELEASES=(0.5.23)

medusa_setup_sglang() {
  local prefix=$1
  medusa_setup_torch "$prefix" "$MEDUSA_ROOT/scripts/lib/engines-sglang-requirements.txt" --no-deps
  echo "$MEDUSA_ROOT/tests/engines/sglang_shims" >"$prefix/lib/python3.13/site-packages/medusa-sglang.pth"
}
