// Graphs that depend on each kind of memory and code that a stage saves or finds.

#include <algorithm>

#include "self_test/engine.hpp"
#include "self_test/images.hpp"

namespace medusa::self_test {
namespace {

void stage_allocations(engine& program) {
  const CUdeviceptr earlier = program.buffer(100);
  program.stage([&] {
    const std::array rows{earlier, program.buffer(200), program.buffer(300) + 8};
    const CUdeviceptr table = program.buffer(0);
    MUST_SUCCEED(cuMemcpyHtoDAsync(table, rows.data(), sizeof rows, program.stream));
    MUST_SUCCEED(cuStreamSynchronize(program.stream));
    program.put([&] { program.call(program.function("fold_table"), program.word, table, 3U); });
  });
}

void stage_writes(engine& program) {
  const CUdeviceptr source = program.buffer(100);
  const CUdeviceptr in = program.buffer(200);
  program.stage([&] {
    program.write(in, 7);
    MUST_SUCCEED(cuMemsetD32Async(in + 16, 9, 4, program.stream));
    MUST_SUCCEED(cuMemcpyDtoDAsync(in + 64, source, 32, program.stream));
    program.put([&] { program.fold(in); });
  });
}

void pinned_buffers(engine& program) {
  needs_attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                  "fixed addresses for pinned memory");
  unsigned* const host = program.allocate_pinned(engine::buffer_bytes);
  std::fill_n(host, engine::words, 3);
  program.stage([&] {
    program.put([&] {
      MUST_SUCCEED(cuMemcpyHtoDAsync(program.word + 64, host, 16, program.stream));
      program.fold(reinterpret_cast<CUdeviceptr>(host));
      MUST_SUCCEED(cuMemcpyDtoHAsync(host + 8, program.word, 4, program.stream));
    });
  });
  program.current().before_launches = [=] { host[1] = 9; };
  program.current().after_launches = [=, &program] { program.write(program.word + 4, host[8]); };
}

void own_mappings(engine& program) {
  const CUdeviceptr mapped = program.reserve(2 * workbench::granule()) + workbench::granule();
  program.map_granule(mapped);
  MUST_SUCCEED(cuMemsetD8Async(mapped, 0, workbench::granule(), program.stream));
  program.fill(mapped, 100);
  program.stage([&] { program.put([&] { program.fold(mapped); }); });
}

void graph_allocations(engine& program) {
  needs_attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, "stream-ordered allocations");
  program.stage([&] {
    program.put([&] {
      CUdeviceptr workspace = 0;
      MUST_SUCCEED(cuMemAllocAsync(&workspace, 1024, program.stream));
      program.call(program.store, workspace, 7U);
      program.fold(workspace, 1);
      MUST_SUCCEED(cuMemFreeAsync(workspace, program.stream));
    });
  });
}

void modules_and_globals(engine& program) {
  program.stage([&] {
    CUmodule module = nullptr;
    CUfunction count = nullptr;
    CUdeviceptr counter = 0;
    CUdeviceptr factor = 0;
    MUST_SUCCEED(cuModuleLoadData(&module, portable_ptx("module")));
    MUST_SUCCEED(cuModuleGetFunction(&count, module, "count"));
    MUST_SUCCEED(cuModuleGetGlobal(&counter, nullptr, module, "counter"));
    MUST_SUCCEED(cuModuleGetGlobal(&factor, nullptr, module, "factor"));
    program.write(counter, 9);
    program.write(factor, 7);
    program.put([&] {
      program.call(count, program.word + 4);
      program.fold(counter, 1);
    });
  });
}

void put_library_kernel(engine& program, const void* image) {
  program.stage([&] {
    CUkernel kernel = nullptr;
    MUST_SUCCEED(cuLibraryGetKernel(&kernel, program.load_library(image), "append"));
    program.put([&] { program.call(reinterpret_cast<CUfunction>(kernel), program.word, 7U); });
  });
}

void ptx_libraries(engine& program) { put_library_kernel(program, portable_ptx("library")); }

void fatbin_libraries(engine& program) {
  int version = 0;
  MUST_SUCCEED(cuDriverGetVersion(&version));
  needs(version >= CUDA_VERSION, "the driver is older than the toolkit that compiled the self-test's fatbin");
  needs(workbench::attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 8,
        "the self-test's fatbin needs a GPU of sm_80 or later");
  put_library_kernel(program, self_test_fatbin);
}

void two_gpus(engine& program) {
  needs_peer_access();
  CUcontext second = nullptr;
  CUdeviceptr remote = 0;
  MUST_SUCCEED(cuDevicePrimaryCtxRetain(&second, 1));
  MUST_SUCCEED(cuCtxSetCurrent(second));
  MUST_SUCCEED(cuMemAlloc(&remote, engine::buffer_bytes));
  MUST_SUCCEED(cuCtxSetCurrent(program.context));
  MUST_SUCCEED(cuCtxEnablePeerAccess(second, 0));
  program.fill(remote, 100);
  program.stage([&] {
    program.put([&] {
      program.fold(remote);
      MUST_SUCCEED(cuMemcpyAsync(remote, program.word, 4, program.stream));
      MUST_SUCCEED(cuMemcpyAsync(program.word + 64, remote, 32, program.stream));
    });
  });
}

constexpr graph_check checks[] = {
    {"stage-allocations", "memory that a stage allocates, such as PyTorch's graph pools", stage_allocations},
    {"stage-writes", "stages that copy into or fill earlier buffers", stage_writes},
    {"pinned-buffers", "graphs that use pinned host memory", pinned_buffers},
    {"own-mappings", "memory that the engine maps itself, such as PyTorch's expandable segments",
     own_mappings},
    {"graph-allocations", "graphs that call cuMemAllocAsync, as cuBLAS may", graph_allocations},
    {"modules-and-globals", "code that a stage loads, as Triton does, and its global variables",
     modules_and_globals},
    {"ptx-libraries", "kernels that a stage loads as a CUlibrary", ptx_libraries},
    {"fatbin-libraries", "compiled kernels that a stage is the first to use, as cuBLAS's are",
     fatbin_libraries},
    {"two-gpus", "one process that uses several GPUs", two_gpus},
};

}  // namespace

std::span<const graph_check> state_checks() { return checks; }

}  // namespace medusa::self_test
