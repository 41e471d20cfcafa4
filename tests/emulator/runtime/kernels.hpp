// What nvcc compiles for the tests of the runtime API. GoogleTest stays out of those files, to build quickly.
#pragma once

#include <cuda_runtime_api.h>

namespace medusa::testing {

// append(unsigned* word, unsigned digit) appends a decimal digit, so that the word shows the order of
// launches.
[[nodiscard]] const void* append_kernel();
void launch_append(unsigned* word, unsigned digit, cudaStream_t stream, unsigned threads = 1);

// Passes `bytes` to the word through the end of that much dynamic shared memory.
[[nodiscard]] const void* use_shared_kernel();
void launch_use_shared(unsigned* word, unsigned bytes);

// `__device__ unsigned table[4] = {1, 2, 3, 4}`, and a kernel that stores its sum.
[[nodiscard]] const void* table_symbol();
void launch_sum_table(unsigned* word);

// A __managed__ variable that starts as 10, after the host has added 1 and a kernel has doubled it.
[[nodiscard]] unsigned change_managed_variable();

// Compiled with --default-stream per-thread: captures a fill with 0 and a kernel that adds the digit, in
// stream 0.
[[nodiscard]] cudaGraph_t capture_in_per_thread_stream(unsigned* word, unsigned digit);

}  // namespace medusa::testing
