#include "tests/contract/fixture.hpp"

#include <cerrno>
#include <cmath>
#include <filesystem>
#include <thread>

void PrintTo(CUresult status, std::ostream* stream) {
  const char* name = nullptr;
  if (cuGetErrorName(status, &name) == CUDA_SUCCESS) {
    *stream << name;
  } else {
    *stream << "status " << static_cast<int>(status);
  }
}

namespace medusa::testing {
namespace {

constexpr const char* child_variable = "MEDUSA_TEST_CHILD";

}  // namespace

void require_success(CUresult status, const char* call, const char* file, int line) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " + call + " returned " +
                           ::testing::PrintToString(status));
}

bool is_child() { return std::getenv(child_variable) != nullptr; }

command child_command() {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  return {std::filesystem::read_symlink("/proc/self/exe"),
          "--gtest_filter=" + std::string(test.test_suite_name()) + "." + test.name()};
}

environment child_environment(environment changes) {
  changes[child_variable] = "1";
  for (const char* inherited : {"GTEST_OUTPUT", "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX"})
    changes[inherited] = std::nullopt;
  return changes;
}

outcome run_child(const environment& changes) { return run(child_command(), child_environment(changes)); }

void expect_child_passes(const environment& changes) { expect_passed(run_child(changes)); }

void expect_passed(const outcome& result) {
  adopt_observations(result.out);
  ASSERT_EQ(result.status, 0) << result;
  if (result.out.find("[  SKIPPED ]") != std::string::npos) GTEST_SKIP() << result.out;
  ASSERT_NE(result.out.find("1 test."), std::string::npos) << "the child ran no test: " << result;
}

void on_other_thread(const std::function<void()>& body) {
  CUcontext current = nullptr;
  OK(cuCtxGetCurrent(&current));
  std::thread([&] {
    try {
      OK(cuCtxSetCurrent(current));
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
  }).join();
}

gate::gate(CUstream stream, double seconds) : stream_(stream), seconds_(seconds) {
  sem_init(&opened_, 0, 0);
  const CUhostFn wait = [](void* data) {
    gate& self = *static_cast<gate*>(data);
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    const long nanoseconds = deadline.tv_nsec + std::lround(self.seconds_ * 1e9);
    deadline = {deadline.tv_sec + nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    while (sem_timedwait(&self.opened_, &deadline) != 0 && errno == EINTR) {
    }
    self.passed_ = true;
  };
  OK(cuLaunchHostFunc(stream, wait, this));
}

gate::~gate() {
  open();
  cuStreamSynchronize(stream_);
  sem_destroy(&opened_);
}

void driver_test::SetUp() {
  OK(cuInit(0));
  // Creating a context takes a GPU a good part of a second, so one reference is kept for all tests.
  static CUcontext kept = nullptr;
  if (kept == nullptr) OK(cuDevicePrimaryCtxRetain(&kept, 0));
  context = kept;
  OK(cuCtxSetCurrent(context));
  OK(cuModuleLoadData(&module, contract_fatbin));
  at_end([this] { cuModuleUnload(module); });
  store = function("store");
  append = function("append");
  stream = make_stream();
  word = allocate(256);
  // Whatever the first launch of a kernel has to load is loaded before any stream is held back.
  OK(launch(append, word, 0));
  OK(launch(store, word, 0));
  OK(cuStreamSynchronize(stream));
}

void driver_test::TearDown() {
  cuCtxSetCurrent(context);
  if (stream != nullptr) end_capture();
  cuCtxSynchronize();
  for (; !cleanups_.empty(); cleanups_.pop_back()) cleanups_.back()();
}

int driver_test::attribute(CUdevice_attribute which) {
  int value = 0;
  OK(cuDeviceGetAttribute(&value, which, 0));
  return value;
}

int driver_test::device_count() {
  int count = 0;
  OK(cuDeviceGetCount(&count));
  return count;
}

std::size_t driver_test::free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  OK(cuMemGetInfo(&free, &total));
  return free;
}

CUfunction driver_test::function(const char* name) const {
  CUfunction found = nullptr;
  OK(cuModuleGetFunction(&found, module, name));
  return found;
}

CUdeviceptr driver_test::allocate(std::size_t bytes) {
  CUdeviceptr address = 0;
  OK(cuMemAlloc(&address, bytes));
  at_end([=] { cuMemFree(address); });
  return address;
}

unsigned* driver_test::allocate_pinned(std::size_t bytes) {
  void* pointer = nullptr;
  OK(cuMemAllocHost(&pointer, bytes));
  at_end([=] { cuMemFreeHost(pointer); });
  return static_cast<unsigned*>(pointer);
}

CUstream driver_test::make_stream(unsigned flags) {
  CUstream created = nullptr;
  OK(cuStreamCreate(&created, flags));
  at_end([=] { cuStreamDestroy(created); });
  return created;
}

CUevent driver_test::make_event(unsigned flags) {
  CUevent created = nullptr;
  OK(cuEventCreate(&created, flags));
  at_end([=] { cuEventDestroy(created); });
  return created;
}

CUlibrary driver_test::load_library(const void* image) {
  CUlibrary loaded = nullptr;
  OK(cuLibraryLoadData(&loaded, image, nullptr, nullptr, 0, nullptr, nullptr, 0));
  at_end([=] { cuLibraryUnload(loaded); });
  return loaded;
}

CUresult driver_test::launch(CUfunction kernel, CUdeviceptr address, unsigned value, CUstream in,
                             unsigned shared_bytes) {
  word_arguments arguments(address, value);
  return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, shared_bytes, in != nullptr ? in : stream,
                        arguments.pointers, nullptr);
}

CUresult driver_test::launch_with(CUfunction kernel, std::vector<CUlaunchAttribute> attributes,
                                  unsigned blocks) {
  word_arguments arguments(word, 1);
  const CUlaunchConfig config{
      blocks, 1, 1, 1, 1, 1, 0, stream, attributes.data(), static_cast<unsigned>(attributes.size())};
  return cuLaunchKernelEx(&config, kernel, arguments.pointers, nullptr);
}

unsigned driver_test::read(CUdeviceptr address) {
  unsigned value = 0;
  OK(cuMemcpyDtoHAsync(&value, address, sizeof value, stream));
  OK(cuStreamSynchronize(stream));
  return value;
}

void driver_test::write(CUdeviceptr address, unsigned value) {
  OK(cuMemcpyHtoDAsync(address, &value, sizeof value, stream));
  OK(cuStreamSynchronize(stream));
}

CUgraph driver_test::make_graph() {
  CUgraph graph = nullptr;
  OK(cuGraphCreate(&graph, 0));
  at_end([=] { cuGraphDestroy(graph); });
  return graph;
}

CUgraph driver_test::capture(const std::function<void()>& body) {
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  body();
  CUgraph graph = nullptr;
  OK(cuStreamEndCapture(stream, &graph));
  at_end([=] { cuGraphDestroy(graph); });
  return graph;
}

CUresult driver_test::end_capture() {
  CUgraph graph = nullptr;
  const CUresult status = cuStreamEndCapture(stream, &graph);
  if (status == CUDA_SUCCESS) cuGraphDestroy(graph);
  return status;
}

CUgraphExec driver_test::instantiate(CUgraph graph, unsigned long long flags) {
  CUgraphExec exec = nullptr;
  OK(cuGraphInstantiateWithFlags(&exec, graph, flags));
  at_end([=] { cuGraphExecDestroy(exec); });
  return exec;
}

unsigned driver_test::run(CUgraphExec exec) {
  write(word, 0);
  OK(cuGraphLaunch(exec, stream));
  return read(word);
}

CUDA_KERNEL_NODE_PARAMS driver_test::node_parameters(CUfunction kernel, word_arguments& arguments) {
  return {kernel, 1, 1, 1, 1, 1, 1, 0, arguments.pointers};
}

CUgraphNode driver_test::add_append(CUgraph graph, unsigned digit, const std::vector<CUgraphNode>& after) {
  word_arguments arguments(word, digit);
  const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(append, arguments);
  CUgraphNode added = nullptr;
  OK(cuGraphAddKernelNode(&added, graph, after.data(), after.size(), &parameters));
  return added;
}

std::vector<CUgraphNode> driver_test::nodes_of(CUgraph graph) {
  std::size_t count = 0;
  OK(cuGraphGetNodes(graph, nullptr, &count));
  std::vector<CUgraphNode> nodes(count);
  if (count != 0) OK(cuGraphGetNodes(graph, nodes.data(), &count));
  return nodes;
}

CUgraphNodeType driver_test::type_of(CUgraphNode node) {
  CUgraphNodeType type{};
  OK(cuGraphNodeGetType(node, &type));
  return type;
}

CUmemAllocationProp driver_test::device_memory(CUmemAllocationHandleType exportable) {
  return {CU_MEM_ALLOCATION_TYPE_PINNED, exportable, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
}

std::size_t driver_test::granule() {
  const CUmemAllocationProp properties = device_memory();
  std::size_t bytes = 0;
  OK(cuMemGetAllocationGranularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  return bytes;
}

CUmemGenericAllocationHandle driver_test::create_granule(const CUmemAllocationProp& properties) {
  CUmemGenericAllocationHandle handle = 0;
  OK(cuMemCreate(&handle, granule(), &properties, 0));
  return handle;
}

void driver_test::set_access(CUdeviceptr address, std::size_t bytes, CUmemAccess_flags flags,
                             CUdevice device) {
  const CUmemAccessDesc rights{{CU_MEM_LOCATION_TYPE_DEVICE, device}, flags};
  OK(cuMemSetAccess(address, bytes, &rights, 1));
}

CUdeviceptr driver_test::reserve(std::size_t bytes, CUdeviceptr hint) {
  CUdeviceptr address = 0;
  OK(cuMemAddressReserve(&address, bytes, 0, hint, 0));
  at_end([=] { cuMemAddressFree(address, bytes); });
  return address;
}

void driver_test::map_granule(CUdeviceptr address, CUmemGenericAllocationHandle handle) {
  OK(cuMemMap(address, granule(), 0, handle, 0));
  at_end([address, bytes = granule()] { cuMemUnmap(address, bytes); });
  OK(cuMemRelease(handle));
  set_access(address, granule());
}

}  // namespace medusa::testing
