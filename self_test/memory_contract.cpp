// What Medusa assumes about the driver's memory calls.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "evidence/digests.hpp"
#include "self_test/checks.hpp"
#include "support/settings.hpp"

namespace medusa::self_test {
namespace {

CUdeviceptr mapped_granules(workbench& bench, std::size_t count) {
  const CUdeviceptr base = bench.reserve(count * workbench::granule());
  for (std::size_t i = 0; i < count; ++i) bench.map_granule(base + i * workbench::granule());
  return base;
}

std::string fixed_addresses(workbench& bench) {
  const range wanted = settings::address_range();
  CUdeviceptr first = 0;
  MUST_SUCCEED(cuMemAddressReserve(&first, wanted.size, 0, wanted.address, 0));
  MUST_SUCCEED(cuMemAddressFree(first, wanted.size));
  expect(first == wanted.address, "cuMemAddressReserve did not give the address that it was asked for");
  expect(bench.reserve(wanted.size, first) == first,
         "a freed range of addresses could not be reserved again");
  const CUdeviceptr last = wanted.end() - workbench::granule();
  bench.map_granule(last);
  MUST_SUCCEED(bench.launch(bench.store, last, 7));
  expect_equal(bench.read(last), 7, "a kernel that writes at the end of the range");
  return fmt::format("memory is mapped in units of {} KiB", workbench::granule() >> 10);
}

std::string adjacent_mappings(workbench& bench) {
  const CUdeviceptr seam = mapped_granules(bench, 2) + workbench::granule();
  const std::array<unsigned, 2> source{1, 2};
  MUST_SUCCEED(cuMemcpyHtoDAsync(seam - 4, source.data(), sizeof source, bench.stream));
  expect_equal(bench.read(seam), 2, "a copy across two mappings");
  bench.run(bench.instantiate(bench.capture([&] {
    MUST_SUCCEED(cuMemsetD32Async(seam - 4, 9, 2, bench.stream));
    MUST_SUCCEED(cuMemcpyDtoDAsync(bench.word, seam - 4, 8, bench.stream));
  })));
  expect_equal(bench.read(bench.word + 4), 9, "a graph that fills and copies across two mappings");
  return {};
}

std::string remapped_memory(workbench& bench) {
  const CUdeviceptr address = bench.reserve(workbench::granule());
  const CUmemGenericAllocationHandle first = workbench::create_granule();
  bench.at_end([=] { cuMemRelease(first); });
  MUST_SUCCEED(cuMemMap(address, workbench::granule(), 0, first, 0));
  workbench::set_access(address, workbench::granule());
  CUgraphExec exec =
      bench.instantiate(bench.capture([&] { MUST_SUCCEED(bench.launch(bench.append, address, 2)); }));
  MUST_SUCCEED(cuMemUnmap(address, workbench::granule()));
  bench.map_granule(address);
  bench.write(address, 4);
  bench.run(exec);
  expect_equal(bench.read(address), 42, "a graph whose memory was mapped anew");
  return {};
}

std::string exported_memory(workbench& bench) {
  constexpr CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  needs_attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, "exportable memory");
  const CUmemGenericAllocationHandle own = workbench::create_granule(workbench::device_memory(type));
  int number = -1;
  MUST_SUCCEED(cuMemExportToShareableHandle(&number, own, type, 0));
  bench.at_end([=] { close(number); });
  CUmemGenericAllocationHandle imported = 0;
  MUST_SUCCEED(cuMemImportFromShareableHandle(&imported, pointer_to(number), type));
  const CUdeviceptr base = bench.reserve(2 * workbench::granule());
  bench.map_granule(base, own);
  bench.map_granule(base + workbench::granule(), imported);
  bench.write(base, 1234);
  expect_equal(bench.read(base + workbench::granule()), 1234, "reading through an imported descriptor");
  return {};
}

std::string registered_memory(workbench& bench) {
  needs_attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                  "access to registered memory at its host address");
  constexpr std::size_t size = 1 << 16;
  void* const pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) fail_with_errno("mmap");
  bench.at_end([=] { munmap(pages, size); });
  MUST_SUCCEED(cuMemHostRegister(pages, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
  bench.at_end([=] { cuMemHostUnregister(pages); });
  MUST_SUCCEED(bench.launch(bench.store, address_of(pages), 7));
  MUST_SUCCEED(cuStreamSynchronize(bench.stream));
  expect_equal(*static_cast<unsigned*>(pages), 7, "a kernel that writes to registered host memory");
  return {};
}

unsigned pointer_attribute(CUpointer_attribute which, CUdeviceptr address) {
  unsigned value = 0;
  void* place = &value;
  const CUresult status = cuPointerGetAttributes(1, &which, &place, address);
  if (status != CUDA_ERROR_INVALID_VALUE) require_success(status, "cuPointerGetAttributes");
  return value;
}

std::string pointer_queries(workbench& bench) {
  const auto type_at = [](CUdeviceptr address) {
    return pointer_attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
  };
  expect_equal(type_at(bench.word + 100), CU_MEMORYTYPE_DEVICE, "asking for the type of device memory");
  expect_equal(type_at(address_of(bench.allocate_pinned(4))), CU_MEMORYTYPE_HOST,
               "asking for the type of pinned memory");
  expect_equal(type_at(address_of(&bench)), 0, "asking for the type of pageable memory");
  CUdeviceptr base = 0;
  MUST_SUCCEED(cuMemGetAddressRange(&base, nullptr, bench.word + 100));
  expect(base == bench.word, "cuMemGetAddressRange did not find the start of an allocation");
  if (workbench::attribute(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY) != 0) {
    CUdeviceptr managed = 0;
    MUST_SUCCEED(cuMemAllocManaged(&managed, 4, CU_MEM_ATTACH_GLOBAL));
    bench.at_end([=] { cuMemFree(managed); });
    expect(pointer_attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, managed) != 0,
           "the driver does not tell that managed memory is managed");
  }
  // Ordinary numbers in kernels' arguments spell the address at which the driver's own region starts.
  constexpr CUdeviceptr own_region = 0x200000000;
  return type_at(own_region) != 0 ? "the driver's own region counts as memory" : "";
}

std::string tensor_map_address(workbench& bench) {
  needs_attribute(CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED, "tensor maps");
  const CUtensorMap map = tensor_map_of(bench.word);
  expect(std::ranges::count(map.opaque, bench.word) != 0,
         "a tensor map does not hold its address as a plain word");
  return {};
}

std::string digest_kernel(workbench& bench) {
  std::string bytes((2 << 20) + 5, '\0');
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i % 251 + i / 4093);
  const CUdeviceptr buffer = bench.allocate(bytes.size());
  device_table devices;
  const std::uint32_t device = devices.current().value();
  devices.write(device, buffer, bytes);
  memory_reader on_device(devices, UINT64_MAX);
  expect(on_device.digests({{buffer, bytes.size()}, device, true}) == block_digests(bytes),
         "the GPU computes other digests of a buffer than the host");
  return {};
}

std::string peer_mappings(workbench& bench) {
  needs_peer_access();
  CUmemAllocationProp on_second = workbench::device_memory();
  on_second.location.id = 1;
  const CUdeviceptr address = bench.reserve(workbench::granule());
  bench.map_granule(address, workbench::create_granule(on_second));
  MUST_SUCCEED(bench.launch(bench.store, address, 7));
  expect_equal(bench.read(address), 7, "a kernel that writes to mapped memory of another GPU");
  return {};
}

constexpr contract_check checks[] = {
    {"fixed-addresses", "every capture and restore", fixed_addresses},
    {"adjacent-mappings", "copies and fills in large buffers", adjacent_mappings},
    {"remapped-memory", "graphs in memory that the engine maps again, as in sleep modes", remapped_memory},
    {"exported-memory", "buffers that ranks share, as in a custom all-reduce", exported_memory},
    {"registered-memory", "stages that use pinned memory", registered_memory},
    {"pointer-queries", "finding the stages that cannot be saved", pointer_queries},
    {"tensor-map-address", "checking the buffers of kernels that use tensor maps", tensor_map_address},
    {"digest-kernel", "capture's comparison of large models", digest_kernel},
    {"peer-mappings", "memory that another GPU reads or writes", peer_mappings},
};

}  // namespace

CUtensorMap tensor_map_of(CUdeviceptr address) {
  const std::array<cuuint64_t, 2> sizes{8, 8};
  const cuuint64_t stride = 8 * sizeof(unsigned);
  const std::array<cuuint32_t, 2> box{4, 4};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map{};
  MUST_SUCCEED(cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, pointer_to(address),
                                      sizes.data(), &stride, box.data(), steps.data(),
                                      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                                      CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

std::span<const contract_check> memory_contract() { return checks; }

}  // namespace medusa::self_test
