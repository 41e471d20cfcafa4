// What Medusa assumes about the driver's entry points, modules and kernels.

#include <dlfcn.h>

#include <tuple>

#include "self_test/checks.hpp"

namespace medusa::self_test {
namespace {

struct library_kernel {
  library_kernel(workbench& bench, const char* name) : library(bench.load_library()) {
    MUST_SUCCEED(cuLibraryGetKernel(&kernel, library, name));
    MUST_SUCCEED(cuKernelGetFunction(&function, kernel));
  }

  CUlibrary library;
  CUkernel kernel = nullptr;
  CUfunction function = nullptr;
};

// Medusa puts a hook in place of a function if the driver's lookup returns that function's exported address.
std::string entry_points(workbench&) {
  constexpr cuuint64_t legacy = CU_GET_PROC_ADDRESS_LEGACY_STREAM;
  constexpr cuuint64_t per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  for (const auto& [name, version, flags, symbol] :
       {std::tuple{"cuMemAlloc", 12000, legacy, "cuMemAlloc_v2"},
        {"cuLibraryLoadData", 12000, legacy, "cuLibraryLoadData"},
        {"cuGetProcAddress", 11030, legacy, "cuGetProcAddress"},
        {"cuGetProcAddress", 12000, legacy, "cuGetProcAddress_v2"},
        {"cuMemcpyHtoD", 12000, per_thread, "cuMemcpyHtoD_v2_ptds"}}) {
    void* address = nullptr;
    MUST_SUCCEED(cuGetProcAddress(name, &address, version, flags, nullptr));
    if (address == nullptr || address != dlsym(driver, symbol))
      fail("looking up {} at version {} does not give the exported {}", name, version, symbol);
  }
  return {};
}

std::string parameter_layout(workbench& bench) {
  std::string layout;
  CUresult status = CUDA_SUCCESS;
  for (std::size_t i = 0, offset = 0, size = 0; i < 8; ++i) {
    status = cuFuncGetParamInfo(bench.function("mixed"), i, &offset, &size);
    if (status != CUDA_SUCCESS) break;
    layout += fmt::format(" {}+{}", offset, size);
  }
  if (layout != " 0+1 8+8 16+2 24+16" || status != CUDA_ERROR_INVALID_VALUE)
    fail("cuFuncGetParamInfo gave the layout{}, and then {}", layout, status_name(status));
  return {};
}

std::string kernel_names(workbench& bench) {
  const auto is_store = [](const char* name) { return name != nullptr && std::string_view(name) == "store"; };
  const char* function_name = nullptr;
  CUmodule module = nullptr;
  MUST_SUCCEED(cuFuncGetName(&function_name, bench.store));
  MUST_SUCCEED(cuFuncGetModule(&module, bench.store));
  expect(is_store(function_name) && module == bench.module, "a function does not tell its name and module");

  const library_kernel loaded(bench, "store");
  const char* kernel_name = nullptr;
  CUlibrary library = nullptr;
  MUST_SUCCEED(cuKernelGetName(&kernel_name, loaded.kernel));
  MUST_SUCCEED(cuKernelGetLibrary(&library, loaded.kernel));
  expect(is_store(kernel_name) && library == loaded.library, "a kernel does not tell its name and library");
  return {};
}

std::string kernel_attributes(workbench& bench) {
  constexpr auto limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  const library_kernel loaded(bench, "use_shared");
  int of_kernel = 0;
  int inherited = 0;
  int of_function = 0;
  MUST_SUCCEED(cuKernelSetAttribute(limit, large_shared_bytes, loaded.kernel, 0));
  MUST_SUCCEED(cuKernelGetAttribute(&of_kernel, limit, loaded.kernel, 0));
  MUST_SUCCEED(cuFuncGetAttribute(&inherited, limit, loaded.function));
  MUST_SUCCEED(cuFuncSetAttribute(loaded.function, limit, large_shared_bytes));
  MUST_SUCCEED(cuFuncGetAttribute(&of_function, limit, loaded.function));
  expect_equal(of_kernel, large_shared_bytes, "reading back a kernel's limit on shared memory");
  expect_equal(of_function, large_shared_bytes, "reading back a function's limit on shared memory");
  for (CUfunction either : {loaded.function, reinterpret_cast<CUfunction>(loaded.kernel)}) {
    bench.write(bench.word, 0);
    MUST_SUCCEED(bench.launch(either, bench.word, large_shared_bytes, bench.stream, large_shared_bytes));
    expect_equal(bench.read(bench.word), large_shared_bytes, "a kernel with large shared memory");
  }
  return inherited == of_kernel ? "a function inherits its kernel's attributes" : "";
}

std::string global_addresses(workbench& bench) {
  CUdeviceptr counter = 0;
  CUdeviceptr factor = 0;
  std::size_t size = 0;
  MUST_SUCCEED(cuModuleGetGlobal(&counter, &size, bench.module, "counter"));
  MUST_SUCCEED(cuModuleGetGlobal(&factor, nullptr, bench.module, "factor"));
  expect_equal(size, sizeof(unsigned), "asking for the size of a global");
  bench.write(counter, 9);
  bench.write(factor, 7);
  void* argument = &bench.word;
  MUST_SUCCEED(
      cuLaunchKernel(bench.function("count"), 1, 1, 1, 1, 1, 1, 0, bench.stream, &argument, nullptr));
  expect_equal(bench.read(bench.word), 70, "a kernel whose global and constant the host has written");
  MUST_SUCCEED(cuLibraryGetGlobal(&counter, nullptr, bench.load_library(), "counter"));
  expect_equal(bench.read(counter), 5, "reading a global from a second load of its image");
  return {};
}

constexpr contract_check checks[] = {
    {"entry-points", "every program that uses the CUDA runtime, such as PyTorch", entry_points},
    {"parameter-layout", "saving any kernel's arguments", parameter_layout},
    {"kernel-names", "finding the code of any saved kernel", kernel_names},
    {"kernel-attributes", "kernels that use over 48 KiB of shared memory", kernel_attributes},
    {"global-addresses", "kernels that use global or constant variables", global_addresses},
};

}  // namespace

std::span<const contract_check> code_contract() { return checks; }

}  // namespace medusa::self_test
