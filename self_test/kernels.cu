// The self-test's kernels. They use nothing that is newer than PTX 8.0 or sm_70: see images.hpp.

#include "self_test/kernels.cuh"

extern "C" {

// Its result depends on the order of its launches, and on each word that it reads.
__global__ void fold(unsigned* result, const unsigned* words, unsigned count) {
  for (unsigned i = 0; i < count; ++i) *result = *result * 31 + words[i];
}

__global__ void fold_table(unsigned* result, const unsigned* const* rows, unsigned count) {
  for (unsigned i = 0; i < count; ++i) *result = *result * 31 + *rows[i];
}

struct alignas(64) tensor_map {
  unsigned long long words[16];
};

// NVIDIA does not document a tensor map's layout, so this only compares the map with a copy of it.
__global__ void count_equal_words(unsigned* result, const tensor_map* copy, tensor_map map) {
  for (unsigned i = 0; i < 16; ++i) *result += map.words[i] == copy->words[i] ? 1 : 0;
}
}
