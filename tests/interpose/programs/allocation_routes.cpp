// Reaches cuMemAlloc in each way that a program can, and prints the route and the address that it gave.
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

namespace {

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s failed\n", what);
  std::exit(1);
}

void allocate(const char* route, void* function) {
  CUdeviceptr address = 0;
  require(
      function != nullptr && reinterpret_cast<PFN_cuMemAlloc_v3020>(function)(&address, 64) == CUDA_SUCCESS,
      route);
  std::printf("%s %llu\n", route, address);
  // Memory from one route is freed through another.
  require(cuMemFree(address) == CUDA_SUCCESS, "cuMemFree");
}

void* by_first_version(void* function, const char* name) {
  void* found = nullptr;
  reinterpret_cast<CUresult (*)(const char*, void**, int, cuuint64_t)>(function)(name, &found, 12000, 0);
  return found;
}

void* by_second_version(void* function, const char* name) {
  void* found = nullptr;
  reinterpret_cast<PFN_cuGetProcAddress_v12000>(function)(name, &found, 12000, 0, nullptr);
  return found;
}

}  // namespace

int main() {
  CUcontext context = nullptr;
  require(cuInit(0) == CUDA_SUCCESS && cuDevicePrimaryCtxRetain(&context, 0) == CUDA_SUCCESS &&
              cuCtxSetCurrent(context) == CUDA_SUCCESS,
          "start-up");
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* first = dlsym(driver, "cuGetProcAddress");
  void* second = dlsym(driver, "cuGetProcAddress_v2");

  allocate("link", reinterpret_cast<void*>(&cuMemAlloc));
  allocate("dlsym", dlsym(driver, "cuMemAlloc_v2"));
  allocate("dlsym-default", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"));
  allocate("dlsym-next", dlsym(RTLD_NEXT, "cuMemAlloc_v2"));
  allocate("dlsym-program", dlsym(dlopen(nullptr, RTLD_NOW), "cuMemAlloc_v2"));
  allocate("cuGetProcAddress", by_first_version(first, "cuMemAlloc"));
  allocate("cuGetProcAddress_v2", by_second_version(second, "cuMemAlloc"));
  allocate("linked-cuGetProcAddress_v2",
           by_second_version(reinterpret_cast<void*>(&cuGetProcAddress), "cuMemAlloc"));
  allocate("looked-up-cuGetProcAddress_v2",
           by_second_version(by_first_version(first, "cuGetProcAddress"), "cuMemAlloc"));
}
