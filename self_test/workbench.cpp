#include "self_test/workbench.hpp"

#include <map>
#include <stdexcept>
#include <string_view>

namespace medusa::self_test {

std::string status_name(CUresult status) {
  const char* name = nullptr;
  const bool is_known = cuGetErrorName(status, &name) == CUDA_SUCCESS && name != nullptr;
  return is_known ? name : "status " + std::to_string(status);
}

void require_success(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const std::string_view text = call;
  throw std::runtime_error(std::string(text.substr(0, text.find('('))) + " returned " + status_name(status));
}

void workbench::set_up(const void* image, CUdevice device) {
  image_ = image;
  MUST_SUCCEED(cuInit(0));
  // Creating a context takes a GPU a good part of a second, so one reference is kept for the whole process.
  static std::map<CUdevice, CUcontext> kept;
  if (kept[device] == nullptr) MUST_SUCCEED(cuDevicePrimaryCtxRetain(&kept[device], device));
  context = kept[device];
  MUST_SUCCEED(cuCtxSetCurrent(context));
  MUST_SUCCEED(cuModuleLoadData(&module, image));
  at_end([this] { cuModuleUnload(module); });
  store = function("store");
  append = function("append");
  stream = make_stream();
  word = allocate(256);
  // Whatever the first launch of a kernel has to load is loaded before any stream is held back.
  MUST_SUCCEED(launch(append, word, 0));
  MUST_SUCCEED(launch(store, word, 0));
  MUST_SUCCEED(cuStreamSynchronize(stream));
}

void workbench::tear_down() {
  cuCtxSetCurrent(context);
  if (stream != nullptr) end_capture();
  cuCtxSynchronize();
  for (; !cleanups_.empty(); cleanups_.pop_back()) cleanups_.back()();
}

int workbench::attribute(CUdevice_attribute which) {
  int value = 0;
  MUST_SUCCEED(cuDeviceGetAttribute(&value, which, 0));
  return value;
}

int workbench::device_count() {
  int count = 0;
  MUST_SUCCEED(cuDeviceGetCount(&count));
  return count;
}

std::size_t workbench::free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  MUST_SUCCEED(cuMemGetInfo(&free, &total));
  return free;
}

CUfunction workbench::function(const char* name) const {
  CUfunction found = nullptr;
  MUST_SUCCEED(cuModuleGetFunction(&found, module, name));
  return found;
}

CUdeviceptr workbench::allocate(std::size_t bytes) {
  CUdeviceptr address = 0;
  MUST_SUCCEED(cuMemAlloc(&address, bytes));
  at_end([=] { cuMemFree(address); });
  return address;
}

unsigned* workbench::allocate_pinned(std::size_t bytes) {
  void* pointer = nullptr;
  MUST_SUCCEED(cuMemAllocHost(&pointer, bytes));
  at_end([=] { cuMemFreeHost(pointer); });
  return static_cast<unsigned*>(pointer);
}

CUstream workbench::make_stream(unsigned flags) {
  CUstream created = nullptr;
  MUST_SUCCEED(cuStreamCreate(&created, flags));
  at_end([=] { cuStreamDestroy(created); });
  return created;
}

CUevent workbench::make_event(unsigned flags) {
  CUevent created = nullptr;
  MUST_SUCCEED(cuEventCreate(&created, flags));
  at_end([=] { cuEventDestroy(created); });
  return created;
}

CUlibrary workbench::load_library(const void* image) {
  CUlibrary loaded = nullptr;
  MUST_SUCCEED(cuLibraryLoadData(&loaded, image != nullptr ? image : image_, nullptr, nullptr, 0, nullptr,
                                 nullptr, 0));
  at_end([=] { cuLibraryUnload(loaded); });
  return loaded;
}

CUresult workbench::launch(CUfunction kernel, CUdeviceptr address, unsigned value, CUstream in,
                           unsigned shared_bytes) {
  word_arguments arguments(address, value);
  return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, shared_bytes, in != nullptr ? in : stream,
                        arguments.pointers, nullptr);
}

CUresult workbench::launch_with(CUfunction kernel, std::vector<CUlaunchAttribute> attributes,
                                unsigned blocks) {
  word_arguments arguments(word, 1);
  const CUlaunchConfig config{
      blocks, 1, 1, 1, 1, 1, 0, stream, attributes.data(), static_cast<unsigned>(attributes.size())};
  return cuLaunchKernelEx(&config, kernel, arguments.pointers, nullptr);
}

unsigned workbench::read(CUdeviceptr address) {
  unsigned value = 0;
  MUST_SUCCEED(cuMemcpyDtoHAsync(&value, address, sizeof value, stream));
  MUST_SUCCEED(cuStreamSynchronize(stream));
  return value;
}

void workbench::write(CUdeviceptr address, unsigned value) {
  MUST_SUCCEED(cuMemcpyHtoDAsync(address, &value, sizeof value, stream));
  MUST_SUCCEED(cuStreamSynchronize(stream));
}

CUgraph workbench::make_graph() {
  CUgraph graph = nullptr;
  MUST_SUCCEED(cuGraphCreate(&graph, 0));
  at_end([=] { cuGraphDestroy(graph); });
  return graph;
}

CUgraph workbench::capture(const std::function<void()>& body) {
  MUST_SUCCEED(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  body();
  CUgraph graph = nullptr;
  MUST_SUCCEED(cuStreamEndCapture(stream, &graph));
  at_end([=] { cuGraphDestroy(graph); });
  return graph;
}

CUresult workbench::end_capture() {
  CUgraph graph = nullptr;
  const CUresult status = cuStreamEndCapture(stream, &graph);
  if (status == CUDA_SUCCESS) cuGraphDestroy(graph);
  return status;
}

CUgraphExec workbench::instantiate(CUgraph graph, unsigned long long flags) {
  CUgraphExec exec = nullptr;
  MUST_SUCCEED(cuGraphInstantiateWithFlags(&exec, graph, flags));
  at_end([=] { cuGraphExecDestroy(exec); });
  return exec;
}

unsigned workbench::run(CUgraphExec exec) {
  write(word, 0);
  MUST_SUCCEED(cuGraphLaunch(exec, stream));
  return read(word);
}

CUDA_KERNEL_NODE_PARAMS workbench::node_parameters(CUfunction kernel, word_arguments& arguments) {
  return {kernel, 1, 1, 1, 1, 1, 1, 0, arguments.pointers};
}

CUgraphNode workbench::add_append(CUgraph graph, unsigned digit, const std::vector<CUgraphNode>& after) {
  word_arguments arguments(word, digit);
  const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(append, arguments);
  CUgraphNode added = nullptr;
  MUST_SUCCEED(cuGraphAddKernelNode(&added, graph, after.data(), after.size(), &parameters));
  return added;
}

std::vector<CUgraphNode> workbench::nodes_of(CUgraph graph) {
  std::size_t count = 0;
  MUST_SUCCEED(cuGraphGetNodes(graph, nullptr, &count));
  std::vector<CUgraphNode> nodes(count);
  if (count != 0) MUST_SUCCEED(cuGraphGetNodes(graph, nodes.data(), &count));
  return nodes;
}

CUgraphNodeType workbench::type_of(CUgraphNode node) {
  CUgraphNodeType type{};
  MUST_SUCCEED(cuGraphNodeGetType(node, &type));
  return type;
}

CUmemAllocationProp workbench::device_memory(CUmemAllocationHandleType exportable) {
  return {CU_MEM_ALLOCATION_TYPE_PINNED, exportable, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
}

std::size_t workbench::granule() {
  const CUmemAllocationProp properties = device_memory();
  std::size_t bytes = 0;
  MUST_SUCCEED(cuMemGetAllocationGranularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  return bytes;
}

CUmemGenericAllocationHandle workbench::create_granule(const CUmemAllocationProp& properties) {
  CUmemGenericAllocationHandle handle = 0;
  MUST_SUCCEED(cuMemCreate(&handle, granule(), &properties, 0));
  return handle;
}

void workbench::set_access(CUdeviceptr address, std::size_t bytes, CUmemAccess_flags flags, CUdevice device) {
  const CUmemAccessDesc rights{{CU_MEM_LOCATION_TYPE_DEVICE, device}, flags};
  MUST_SUCCEED(cuMemSetAccess(address, bytes, &rights, 1));
}

CUdeviceptr workbench::reserve(std::size_t bytes, CUdeviceptr hint) {
  CUdeviceptr address = 0;
  MUST_SUCCEED(cuMemAddressReserve(&address, bytes, 0, hint, 0));
  at_end([=] { cuMemAddressFree(address, bytes); });
  return address;
}

void workbench::map_granule(CUdeviceptr address, CUmemGenericAllocationHandle handle) {
  MUST_SUCCEED(cuMemMap(address, granule(), 0, handle, 0));
  at_end([address, bytes = granule()] { cuMemUnmap(address, bytes); });
  MUST_SUCCEED(cuMemRelease(handle));
  set_access(address, granule());
}

}  // namespace medusa::self_test
