// Kernels for tests of multicast, which needs compute capability 9.0. Each thread takes one word.

extern "C" {

__global__ void store_to_all(unsigned* to_all, unsigned value) {
  asm volatile("multimem.st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to_all + threadIdx.x), "r"(value)
               : "memory");
}

__global__ void store_plainly(unsigned* to_all, unsigned value) { to_all[threadIdx.x] = value; }

// Replaces every device's word by the sum of all of them and `addend`.
__global__ void sum_over_all(unsigned* to_all, unsigned addend) {
  unsigned* const word = to_all + threadIdx.x;
  unsigned sum = 0;
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add.u32 %0, [%1];" : "=r"(sum) : "l"(word) : "memory");
  asm volatile("multimem.st.relaxed.sys.global.u32 [%0], %1;" ::"l"(word), "r"(sum + addend) : "memory");
}

// An all-reduce for one block on each of `ranks` devices. The symmetric buffer holds a counter of arrivals, a
// counter of this device's calls, and then the words. The counters must stay in step on all devices.
__global__ void all_reduce(unsigned* out, unsigned* own, unsigned* to_all, unsigned ranks) {
  const auto meet = [&] {
    __syncthreads();
    if (threadIdx.x == 0) {
      const unsigned expected = ++own[1] * ranks;
      asm volatile("multimem.red.release.sys.global.add.u32 [%0], 1;" ::"l"(to_all) : "memory");
      for (unsigned seen = 0; seen < expected;)
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(own) : "memory");
    }
    __syncthreads();
  };
  own[2 + threadIdx.x] = out[threadIdx.x];
  meet();
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add.u32 %0, [%1];"
               : "=r"(out[threadIdx.x])
               : "l"(to_all + 2 + threadIdx.x)
               : "memory");
  meet();
}
}
