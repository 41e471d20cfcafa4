# shellcheck shell=bash
# Sets up a compiler and libraries that build for glibc 2.28. Source setup.sh first.

# Debian has httplib only as a shared library, which needs a later glibc. conda-forge's is a header.
MEDUSA_MANYLINUX_PACKAGES=(gxx_impl_linux-64=12 sysroot_linux-64=2.28 cpp-httplib=0.18)

medusa_install_manylinux() {
  local prefix=$1
  medusa_say "Installing a compiler for glibc 2.28 into $prefix (about 1 GB)"
  medusa_conda_create "$prefix" "${MEDUSA_MANYLINUX_PACKAGES[@]}"
  # conda's compiler would give every program a run path into this folder.
  sed -i 's/%{!static:-rpath [^}]*}//' "$prefix"/lib/gcc/*/*/specs
}

# medusa_setup_manylinux PREFIX
# Makes the folder that cmake/manylinux.cmake reads. Call medusa_setup first.
medusa_setup_manylinux() {
  local prefix=$1 others=$1/third-party
  medusa_once "$prefix/conda-meta/medusa-packages" "${MEDUSA_MANYLINUX_PACKAGES[*]}" medusa_install_manylinux "$prefix"

  # The other libraries are the same as in every build. They are linked here one by one, because /usr/include also
  # has the machine's glibc. A static library binds to glibc only when it is linked, which fails if 2.28 lacks a function.
  mkdir -p "$others/include" "$others/lib/pkgconfig"
  ln -sf -t "$others/include" /usr/include/{CLI,fmt,nlohmann,protozero,lz4.h,pcre2.h,utf8proc.h,xxhash.h,zstd.h} \
    "$MEDUSA_NCCL_ROOT/include/nccl.h" "$prefix/include/httplib.h"
  ln -sf -t "$others/lib" /usr/lib/x86_64-linux-gnu/lib{lz4,pcre2-8,utf8proc,zstd}.a
  ln -sf "$prefix/share/licenses/httplib/LICENSE" "$others/include/httplib.h.LICENSE"
  printf 'Name: cpp-httplib\nDescription: Header only\nVersion: 0\n' >"$others/lib/pkgconfig/cpp-httplib.pc"
}
