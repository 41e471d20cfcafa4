// What the hooks cost. A stage that restores afterwards shows that Medusa was serving the calls.
#include <dlfcn.h>

#include <cmath>
#include <random>

#include "benchmarks/clock.hpp"
#include "benchmarks/start.hpp"

namespace medusa::bench {
namespace {

constexpr std::size_t granule = 2 << 20;

void report_median_time(double count, auto&& work) {
  std::vector<double> times(static_cast<std::size_t>(count));
  for (double& time : times) time = seconds_of(work);
  report("pair", median(times));
}

double free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  BENCH_CUDA(cuMemGetInfo, &free, &total);
  return static_cast<double>(free);
}

const void* library_of(const void* function) {
  Dl_info found{};
  if (dladdr(function, &found) == 0) fail("a launch function is in no library");
  return found.dli_fbase;
}

}  // namespace

// The baseline reserves its addresses once, and does not wait for the GPU before it frees, as cuMemFree has
// to.
void time_bare_allocations(const start& self) {
  const CUmemLocation device{CU_MEM_LOCATION_TYPE_DEVICE, 0};
  // Like cuMemAlloc's, this memory can be shared with another process.
  const CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED,
                                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, device};
  const CUmemAccessDesc access{device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUdeviceptr address = 0;
  BENCH_CUDA(cuMemAddressReserve, &address, granule, 0, 0, 0);
  report_median_time(self.amount, [&] {
    CUmemGenericAllocationHandle handle = 0;
    BENCH_CUDA(cuMemCreate, &handle, granule, &properties, 0);
    BENCH_CUDA(cuMemMap, address, granule, 0, handle, 0);
    BENCH_CUDA(cuMemSetAccess, address, granule, &access, 1);
    BENCH_CUDA(cuMemUnmap, address, granule);
    BENCH_CUDA(cuMemRelease, handle);
  });
}

void time_allocations(const start& self) {
  report_median_time(self.amount, [] { BENCH_CUDA(cuMemFree, allocate(granule)); });
  restore_stages(self);
}

// Every doubling from 256 B to 1 MiB is equally likely. cuMemAlloc aligns to 512 bytes.
void measure_device_memory(const start& self) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run gets the same sizes
  std::uniform_real_distribution<double> exponent(8, 20);
  std::vector<CUdeviceptr> buffers(static_cast<std::size_t>(self.amount));
  const double before = free_memory();
  double aligned = 0;
  for (CUdeviceptr& buffer : buffers) {
    const double bytes = std::floor(std::exp2(exponent(random)));
    buffer = allocate(static_cast<std::size_t>(bytes));
    aligned += std::ceil(bytes / 512) * 512;
  }
  report("used", before - free_memory());
  report("aligned", aligned);
  for (const CUdeviceptr buffer : buffers) BENCH_CUDA(cuMemFree, buffer);
  restore_stages(self);
}

// The routes are the loader's own search, dlsym on the driver, and cuGetProcAddress for both default streams.
void count_hooked_launches(const start& self) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const void* const drivers_own = library_of(dlsym(driver, "cuDriverGetVersion"));
  double routes = 0;
  double hooked = 0;
  const auto count = [&](const void* function) {
    routes += 1;
    hooked += library_of(function) == drivers_own ? 0 : 1;
  };
  for (const char* name :
       {"cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel", "cuGraphLaunch"}) {
    count(dlsym(RTLD_DEFAULT, name));
    count(dlsym(driver, name));
    for (const auto flags :
         {CU_GET_PROC_ADDRESS_LEGACY_STREAM, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM}) {
      void* function = nullptr;
      BENCH_CUDA(cuGetProcAddress, name, &function, 12000, flags, nullptr);
      count(function);
    }
  }
  report("routes", routes);
  report("hooked", hooked);
  restore_stages(self);
}

}  // namespace medusa::bench
