# shellcheck shell=bash
# Sets up vLLM's own wheel: over the PyTorch that runs on the emulator, or as it is for a GPU.
# docs/internals/benches.md describes the emulator's bench.

MEDUSA_VLLM_BENCH=$MEDUSA_ROOT/tests/engines/vllm_bench
MEDUSA_VLLM_REQUIREMENTS=$MEDUSA_ROOT/scripts/lib/engines-vllm-requirements.txt
# The wheel has these kernels only as machine code, so they are compiled from the same release's source.
MEDUSA_VLLM_KERNELS=(cache_kernels custom_all_reduce vocab_parallel_embedding_kernels)
# Only the matrix of models needs these.
MEDUSA_VLLM_MATRIX_KERNELS=(activation_kernels layernorm_kernels pos_encoding_kernels
  attention/merge_attn_states moe/{grouped_topk,moe_align_sum,topk_softmax}_kernels
  quantization/marlin/{awq,gptq}_marlin_repack quantization/w8a8/fp8/{common,per_token_group_quant}
  quantization/fused_kernels/fused_{silu_mul_block,layernorm_dynamic_per_token}_quant)
# The matrix runs on these too.
# shellcheck disable=SC2034  # engines.sh reads it
MEDUSA_VLLM_OTHER_RELEASES=(0.36.0)

medusa_vllm_version() { sed -n 's/^vllm==//p' "$MEDUSA_VLLM_REQUIREMENTS"; }

# medusa_compile_vllm_kernels PREFIX FOLDER VERSION KERNEL...
medusa_compile_vllm_kernels() {
  local prefix=$1 output=$2/vllm-ptx version=$3 name work=$2/vllm-source
  medusa_say "Compiling kernels of vLLM $version to PTX"
  mkdir -p "$work" "$output"
  VLLM_VERSION_OVERRIDE=$version VLLM_TARGET_DEVICE=empty "$prefix/bin/python" -m pip download --quiet \
    --disable-pip-version-check --no-deps --no-binary vllm --no-build-isolation --dest "$work" "vllm==$version" >&2 ||
    medusa_die "pip could not fetch the source of vLLM $version"
  tar -xzf "$work/vllm-$version.tar.gz" -C "$work" --strip-components 1 "vllm-$version/csrc"
  for name in "${@:4}"; do
    "$MEDUSA_NVCC" -ptx -arch compute_80 -std=c++20 --expt-relaxed-constexpr --extended-lambda -w \
      -DUSE_CUDA -DENABLE_FP8 -I "$work/csrc" -isystem "$prefix/include" \
      -o "$output/${name##*/}.ptx" "$work/csrc/$name.cu" ||
      medusa_die "nvcc could not compile vLLM's $name.cu"
  done
  rm -r "$work"
}

medusa_setup_vllm() {
  local prefix=$1 version
  version=$(medusa_vllm_version)
  medusa_setup_torch "$prefix" "$MEDUSA_VLLM_REQUIREMENTS" --no-deps
  cc -shared -fPIC -o "$prefix/lib/libolder_torch.so" "$MEDUSA_VLLM_BENCH/older_torch.c"
  printf '%s\n' "$MEDUSA_VLLM_BENCH" 'import older_torch' >"$prefix/lib/python3.13/site-packages/medusa-vllm.pth"
  medusa_once "$prefix/conda-meta/medusa-kernels" "$version ${MEDUSA_VLLM_KERNELS[*]}" \
    medusa_compile_vllm_kernels "$prefix" "$prefix" "$version" "${MEDUSA_VLLM_KERNELS[@]}"
  [[ -z ${MEDUSA_TEST_MATRIX:-} ]] ||
    medusa_once "$prefix/conda-meta/medusa-matrix-kernels" "$version ${MEDUSA_VLLM_MATRIX_KERNELS[*]}" \
      medusa_compile_vllm_kernels "$prefix" "$prefix" "$version" "${MEDUSA_VLLM_MATRIX_KERNELS[@]}"
}

# medusa_complete_vllm_release PREFIX FOLDER VERSION
medusa_complete_vllm_release() {
  medusa_compile_vllm_kernels "$@" "${MEDUSA_VLLM_KERNELS[@]}" "${MEDUSA_VLLM_MATRIX_KERNELS[@]}"
}

medusa_install_stock_vllm() {
  medusa_say "Installing vLLM $2 into $1 (about 10 GB)"
  python3 -m venv "$1" || medusa_die "python3 could not make a virtual environment in $1"
  "$1/bin/python" -m pip install --quiet --disable-pip-version-check "vllm==$2" >&2 ||
    medusa_die "pip could not install vLLM $2"
}

# Makes PREFIX/bin/python for a GPU, with vLLM and its dependencies from PyPI, and this checkout's package.
medusa_setup_stock_vllm() {
  local prefix=$1 version packages
  version=$(medusa_vllm_version)
  # Triton compiles its launchers against Python's headers.
  medusa_apt python3-dev
  medusa_once "$prefix/medusa-vllm" "$version" medusa_install_stock_vllm "$prefix" "$version"
  packages=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  printf '%s\n' "$MEDUSA_ROOT/python" >"$packages/medusa.pth"
}
