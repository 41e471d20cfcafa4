// Kernels that images_test.cpp loads as machine code.
extern "C" __global__ void store(unsigned* word, unsigned value) { *word = 1000 / (value + 8); }

namespace {
__global__ void hidden(unsigned* word, unsigned value) { *word = value; }
}  // namespace

void* hidden_kernel() { return reinterpret_cast<void*>(hidden); }
