// Images, modules, libraries, function attributes and launches.

#include <algorithm>
#include <cstring>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

constexpr unsigned large_shared = 56 << 10;  // over the default limit, and within every GPU's opt-in
constexpr CUfunction_attribute shared_limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;

class Modules : public driver_test {
 protected:
  CUmodule load(const void* image) {
    CUmodule loaded = nullptr;
    OK(cuModuleLoadData(&loaded, image));
    at_end([=] { cuModuleUnload(loaded); });
    return loaded;
  }

  // Increments the module's `counter`, which starts at 5, and returns it times `factor`, which starts at 3.
  unsigned count_in(CUmodule home) {
    CUfunction count = nullptr;
    OK(cuModuleGetFunction(&count, home, "count"));
    OK(launch(count, word, 0));
    return read(word);
  }

  static CUmodule module_of(CUlibrary library) {
    CUmodule found = nullptr;
    OK(cuLibraryGetModule(&found, library));
    return found;
  }

  static CUkernel kernel_of(CUlibrary library, const char* name) {
    CUkernel found = nullptr;
    OK(cuLibraryGetKernel(&found, library, name));
    return found;
  }

  static CUfunction function_of(CUkernel kernel) {
    CUfunction found = nullptr;
    OK(cuKernelGetFunction(&found, kernel));
    return found;
  }
};

template <class T>
T field(std::size_t offset) {
  T value;
  std::memcpy(&value, contract_fatbin + offset, sizeof value);
  return value;
}

TEST_F(Modules, AFatbinIsItsHeaderPlusTheSizeStatedThere) {
  EXPECT_EQ(field<std::uint32_t>(0), 0xba55ed50);
  EXPECT_EQ(field<std::uint16_t>(6) + field<std::uint64_t>(8), contract_fatbin_size);
}

TEST_F(Modules, EveryFormOfImageLoads) {
  const struct {
    unsigned magic = 0x466243b1;
    unsigned version = 1;
    const void* fatbin = contract_fatbin;
    const void* unused = nullptr;
  } wrapper;
  EXPECT_EQ(count_in(load(contract_fatbin)), 18U);
  EXPECT_EQ(count_in(load(contract_ptx)), 18U);
  EXPECT_EQ(count_in(module_of(load_library(&wrapper))), 18U);
  EXPECT_EQ(count_in(module_of(load_library(contract_ptx))), 18U);
}

TEST_F(Modules, FilesLoad) {
  const temporary_folder folder;
  const std::string path = folder / "kernels.fatbin";
  write_file(path, {reinterpret_cast<const char*>(contract_fatbin), contract_fatbin_size});
  CUmodule loaded = nullptr;
  OK(cuModuleLoad(&loaded, path.c_str()));
  EXPECT_EQ(count_in(loaded), 18U);
  OK(cuModuleUnload(loaded));
  CUlibrary library = nullptr;
  OK(cuLibraryLoadFromFile(&library, path.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  EXPECT_EQ(count_in(module_of(library)), 18U);
  OK(cuLibraryUnload(library));
  EXPECT_EQ(cuModuleLoad(&loaded, (folder / "absent").c_str()), CUDA_ERROR_FILE_NOT_FOUND);
}

TEST_F(Modules, TheLinkersOutputLoadsFromACopy) {
  CUlinkState linker = nullptr;
  std::string text(reinterpret_cast<const char*>(contract_ptx));
  OK(cuLinkCreate(0, nullptr, nullptr, &linker));
  OK(cuLinkAddData(linker, CU_JIT_INPUT_PTX, text.data(), text.size() + 1, "kernels", 0, nullptr, nullptr));
  void* image = nullptr;
  std::size_t size = 0;
  OK(cuLinkComplete(linker, &image, &size));
  const std::string copy(static_cast<const char*>(image), size);
  OK(cuLinkDestroy(linker));
  EXPECT_EQ(count_in(load(copy.data())), 18U);
}

TEST_F(Modules, AnImageCanGoOnceItIsLoaded) {
  std::vector<unsigned char> image(contract_fatbin, contract_fatbin + contract_fatbin_size);
  CUmodule loaded = load(image.data());
  CUlibrary library = load_library(image.data());
  std::fill(image.begin(), image.end(), 0);
  EXPECT_EQ(count_in(loaded), 18U);
  EXPECT_EQ(count_in(module_of(library)), 18U);
}

TEST_F(Modules, BadImagesAndNamesAreErrors) {
  CUmodule loaded = nullptr;
  CUfunction found = nullptr;
  CUdeviceptr address = 0;
  EXPECT_NE(cuModuleLoadData(&loaded, std::string(256, 'x').c_str()), CUDA_SUCCESS);
  EXPECT_EQ(cuModuleGetFunction(&found, module, "absent"), CUDA_ERROR_NOT_FOUND);
  EXPECT_EQ(cuModuleGetGlobal(&address, nullptr, module, "absent"), CUDA_ERROR_NOT_FOUND);
}

TEST_F(Modules, EachLoadHasItsOwnGlobals) {
  EXPECT_EQ(count_in(module), 18U);
  EXPECT_EQ(count_in(module), 21U);
  EXPECT_EQ(count_in(load(contract_fatbin)), 18U);
}

TEST_F(Modules, TheHostWritesGlobalsAndConstantsByAddress) {
  CUdeviceptr counter = 0;
  CUdeviceptr factor = 0;
  std::size_t size = 0;
  OK(cuModuleGetGlobal(&counter, &size, module, "counter"));
  OK(cuModuleGetGlobal(&factor, nullptr, module, "factor"));
  EXPECT_EQ(size, 4U);
  write(counter, 9);
  write(factor, 7);
  EXPECT_EQ(count_in(module), 70U);
  CUdeviceptr base = 0;
  observe("cuMemGetAddressRange on a global", cuMemGetAddressRange(&base, &size, counter));
  observe("the range is the global's own", base == counter && size == 4);
}

TEST_F(Modules, ALibraryHasOneModuleInEachContext) {
  CUlibrary library = load_library();
  CUdeviceptr from_library = 0;
  CUdeviceptr from_module = 0;
  OK(cuLibraryGetGlobal(&from_library, nullptr, library, "counter"));
  OK(cuModuleGetGlobal(&from_module, nullptr, module_of(library), "counter"));
  EXPECT_EQ(from_library, from_module);
  write(from_library, 9);
  CUmodule first = module_of(library);

  CUcontext other = nullptr;
  OK(cuCtxCreate(&other, nullptr, 0, 0));
  EXPECT_NE(module_of(library), first);
  unsigned value = 0;
  OK(cuLibraryGetGlobal(&from_library, nullptr, library, "counter"));
  OK(cuMemcpyDtoH(&value, from_library, sizeof value));
  EXPECT_EQ(value, 5U);
  OK(cuCtxDestroy(other));
}

TEST_F(Modules, FunctionsAndKernelsKnowTheirNamesAndHomes) {
  CUlibrary library = load_library();
  CUkernel kernel = kernel_of(library, "append");
  const char* name = nullptr;
  CUmodule home = nullptr;
  CUlibrary home_library = nullptr;
  OK(cuKernelGetName(&name, kernel));
  EXPECT_STREQ(name, "append");
  OK(cuFuncGetName(&name, store));
  EXPECT_STREQ(name, "store");
  OK(cuFuncGetModule(&home, store));
  EXPECT_EQ(home, module);
  OK(cuFuncGetModule(&home, function_of(kernel)));
  EXPECT_EQ(home, module_of(library));
  OK(cuKernelGetLibrary(&home_library, kernel));
  EXPECT_EQ(home_library, library);
  CUfunction by_name = nullptr;
  OK(cuModuleGetFunction(&by_name, home, "append"));
  EXPECT_EQ(by_name, function_of(kernel));
  observe("cuFuncGetName on a kernel", cuFuncGetName(&name, reinterpret_cast<CUfunction>(kernel)));
}

TEST_F(Modules, FunctionsCanBeListed) {
  unsigned count = 0;
  OK(cuModuleGetFunctionCount(&count, module));
  std::vector<CUfunction> functions(count);
  OK(cuModuleEnumerateFunctions(functions.data(), count, module));
  EXPECT_EQ(std::count(functions.begin(), functions.end(), store), 1);
  unsigned kernels = 0;
  OK(cuLibraryGetKernelCount(&kernels, load_library()));
  EXPECT_EQ(kernels, count);
}

TEST_F(Modules, ALibrarysListedKernelsTellTheirNames) {
  CUlibrary library = load_library();
  unsigned count = 0;
  OK(cuLibraryGetKernelCount(&count, library));
  std::vector<CUkernel> kernels(count);
  OK(cuLibraryEnumerateKernels(kernels.data(), count, library));
  const auto is_store = [](CUkernel kernel) {
    const char* name = nullptr;
    OK(cuKernelGetName(&name, kernel));
    return std::string_view(name) == "store";
  };
  EXPECT_EQ(std::ranges::count_if(kernels, is_store), 1);
}

TEST_F(Modules, ParameterInfoEndsWithAnInvalidValue) {
  using layout = std::vector<std::pair<std::size_t, std::size_t>>;
  layout found;
  CUresult status = CUDA_SUCCESS;
  for (std::size_t offset = 0, size = 0; found.size() < 10; found.emplace_back(offset, size)) {
    status = cuFuncGetParamInfo(function("mixed"), found.size(), &offset, &size);
    if (status != CUDA_SUCCESS) break;
  }
  EXPECT_EQ(status, CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(found, (layout{{0, 1}, {8, 8}, {16, 2}, {24, 16}}));
}

TEST_F(Modules, PackedArgumentsFollowThatLayout) {
  std::uint64_t packed[] = {1, word, 20, 30, 400};
  std::size_t size = sizeof packed;
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                   CU_LAUNCH_PARAM_END};
  OK(cuLaunchKernel(function("mixed"), 1, 1, 1, 1, 1, 1, 0, stream, nullptr, extra));
  EXPECT_EQ(read(word), 451U);
}

TEST_F(Modules, AKernelLaunchesInPlaceOfAFunction) {
  OK(launch(reinterpret_cast<CUfunction>(kernel_of(load_library(), "store")), word, 7));
  EXPECT_EQ(read(word), 7U);
}

TEST_F(Modules, AFunctionLaunchesOnlyInItsContext) {
  CUcontext other = nullptr;
  OK(cuCtxCreate(&other, nullptr, 0, 0));
  const CUresult status = launch(store, word, 7, CU_STREAM_LEGACY);
  observe("launching another context's function", status);
  EXPECT_NE(status, CUDA_SUCCESS);
  OK(cuCtxDestroy(other));
}

TEST_F(Modules, LaunchShapesAreChecked) {
  word_arguments arguments(word, 1);
  EXPECT_EQ(cuLaunchKernel(store, 0, 1, 1, 1, 1, 1, 0, stream, arguments.pointers, nullptr),
            CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuLaunchKernel(store, 1, 65536, 1, 1, 1, 1, 0, stream, arguments.pointers, nullptr),
            CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuLaunchKernel(store, 1, 1, 1, 64, 32, 1, 0, stream, arguments.pointers, nullptr),
            CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuLaunchCooperativeKernel(store, 1 << 20, 1, 1, 1024, 1, 1, 0, stream, arguments.pointers),
            CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
}

TEST_F(Modules, LargeSharedMemoryNeedsTheOptIn) {
  CUfunction kernel = function("use_shared");
  EXPECT_EQ(launch(kernel, word, large_shared, stream, large_shared), CUDA_ERROR_INVALID_VALUE);
  OK(cuFuncSetAttribute(kernel, shared_limit, large_shared));
  OK(launch(kernel, word, large_shared, stream, large_shared));
  EXPECT_EQ(read(word), large_shared);
  EXPECT_EQ(cuFuncSetAttribute(kernel, shared_limit, 1 << 20), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Modules, SettingAnAttributeOnBothServesKernelAndFunction) {
  CUkernel kernel = kernel_of(load_library(), "use_shared");
  CUfunction its_function = function_of(kernel);
  OK(cuKernelSetAttribute(shared_limit, large_shared, kernel, 0));
  int inherited = 0;
  OK(cuFuncGetAttribute(&inherited, shared_limit, its_function));
  observe_quirk("function-inherits", inherited == large_shared);
  OK(cuFuncSetAttribute(its_function, shared_limit, large_shared));
  for (CUfunction either : {its_function, reinterpret_cast<CUfunction>(kernel)}) {
    write(word, 0);
    OK(launch(either, word, large_shared, stream, large_shared));
    EXPECT_EQ(read(word), large_shared);
  }
}

TEST_F(Modules, AFunctionsLimitOverridesItsKernelsLaterOne) {
  CUkernel kernel = nullptr;
  CUfunction its_function = nullptr;
  OK(cuLibraryGetKernel(&kernel, load_library(), "store"));
  OK(cuKernelGetFunction(&its_function, kernel));
  OK(cuFuncSetAttribute(its_function, shared_limit, large_shared - 1024));
  OK(cuKernelSetAttribute(shared_limit, large_shared, kernel, 0));
  EXPECT_EQ(launch(reinterpret_cast<CUfunction>(kernel), word, 1, stream, large_shared),
            CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Modules, ACarveoutThatIsSetAfterACachePreferenceReadsBack) {
  constexpr CUfunction_attribute carveout = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
  int value = 0;
  OK(cuFuncSetCacheConfig(store, CU_FUNC_CACHE_PREFER_SHARED));
  OK(cuFuncGetAttribute(&value, carveout, store));
  observe("the carveout of a function that prefers shared memory", value);
  OK(cuFuncSetAttribute(store, carveout, 50));
  OK(cuFuncGetAttribute(&value, carveout, store));
  EXPECT_EQ(value, 50);
}

TEST_F(Modules, ClustersDivideTheGridAndLargeOnesNeedTheOptIn) {
  if (attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) == 0) GTEST_SKIP() << "no clusters";
  const auto launch_clusters = [&](unsigned size, unsigned blocks) {
    return launch_with(store,
                       {{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {size, 1, 1}}}},
                       blocks);
  };
  EXPECT_EQ(launch_clusters(2, 4), CUDA_SUCCESS);
  EXPECT_EQ(launch_clusters(2, 3), CUDA_ERROR_INVALID_CLUSTER_SIZE);
  EXPECT_EQ(launch_clusters(16, 16), CUDA_ERROR_INVALID_CLUSTER_SIZE);
  OK(cuFuncSetAttribute(store, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
  observe("a cluster of 16 after the opt-in", launch_clusters(16, 16));
  EXPECT_EQ(read(word), 1U);
}

TEST_F(Modules, LoadingDoesNotDisturbACapture) {
  CUgraph graph = capture([&] {
    CUfunction late = nullptr;
    OK(cuModuleGetFunction(&late, load(contract_fatbin), "store"));
    OK(launch(late, word, 7));
  });
  EXPECT_EQ(run(instantiate(graph)), 7U);
}

}  // namespace
}  // namespace medusa::testing
