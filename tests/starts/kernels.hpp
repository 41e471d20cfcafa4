// The arguments of kernels.cu.
#pragma once

constexpr int words = 32;  // of every buffer and global that a kernel works on

struct mix_arguments {
  char tag;
  unsigned* out;
  short other;
  const unsigned* in;
  unsigned addend;
};

struct __attribute__((packed)) packed_arguments {
  char tag;
  unsigned* out;
};

struct alignas(64) tensor_map_bytes {
  unsigned long long opaque[16];
};
