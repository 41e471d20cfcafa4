// Uses NVIDIA's runtime and cuBLAS and prints every result. Without a GPU these are errors.
#include <cublas_v2.h>
#include <dlfcn.h>

#include <cstdio>

#define SHOW(call) std::printf("%s: %s\n", #call, cudaGetErrorName(call))

__global__ void store(int* word) { *word = 42; }

int main() {
  int number = 0;
  SHOW(cudaDriverGetVersion(&number));
  std::printf("driver version %d\n", number);
  SHOW(cudaGetDeviceCount(&number));

  int* word = nullptr;
  int* pinned = nullptr;
  SHOW(cudaMalloc(&word, sizeof *word));
  SHOW(cudaMallocHost(&pinned, sizeof *pinned));
  store<<<1, 1>>>(word);
  SHOW(cudaGetLastError());
  SHOW(cudaMemcpy(&number, word, sizeof number, cudaMemcpyDeviceToHost));
  std::printf("read %d\n", number);
  SHOW(cudaFreeHost(pinned));
  SHOW(cudaFree(word));

  // cuBLAS has a runtime of its own. It is too large for the GPU bundle, so it is not linked.
  if (void* cublas = dlopen("libcublas.so.13", RTLD_NOW)) {
    cublasHandle_t handle = nullptr;
    const auto create = reinterpret_cast<decltype(&cublasCreate_v2)>(dlsym(cublas, "cublasCreate_v2"));
    std::printf("cublasCreate: %d\n", create(&handle));
  }
}
