// Short forms of the driver's calls, for the self-test and for the driver contract tests. They work on the
// emulator and on a GPU alike, and throw when a call fails.
#pragma once

#include <cuda.h>

#include <functional>
#include <string>
#include <vector>

// Throws unless the call succeeds. The message names no file, since it may go into a bug report.
#define MUST_SUCCEED(call) ::medusa::self_test::require_success(call, #call)

namespace medusa::self_test {

[[nodiscard]] std::string status_name(CUresult status);
void require_success(CUresult status, const char* call);

// The arguments of the kernels that take an address and a number.
struct word_arguments {
  word_arguments(CUdeviceptr address, unsigned value) : address(address), value(value) {}
  word_arguments(const word_arguments&) = delete;
  word_arguments& operator=(const word_arguments&) = delete;

  CUdeviceptr address;
  unsigned value;
  void* pointers[2] = {&address, &value};
};

class workbench {
 public:
  // Makes the device's primary context current, loads an image with the kernels of kernels.cuh, and makes a
  // non-blocking stream and a zeroed word.
  void set_up(const void* image, CUdevice device = 0);
  // Destroys what the other methods have made.
  void tear_down();

  void at_end(std::function<void()> action) { cleanups_.push_back(std::move(action)); }

  static int attribute(CUdevice_attribute which);  // of device 0
  static int device_count();
  static std::size_t free_memory();
  CUfunction function(const char* name) const;

  CUdeviceptr allocate(std::size_t bytes);
  unsigned* allocate_pinned(std::size_t bytes);
  CUstream make_stream(unsigned flags = CU_STREAM_NON_BLOCKING);
  CUevent make_event(unsigned flags = CU_EVENT_DISABLE_TIMING);
  CUlibrary load_library(const void* image = nullptr);  // by default, the image of `set_up`

  CUresult launch(CUfunction kernel, CUdeviceptr address, unsigned value, CUstream in = nullptr,
                  unsigned shared_bytes = 0);
  CUresult launch_with(CUfunction kernel, std::vector<CUlaunchAttribute> attributes, unsigned blocks = 1);

  // Both wait for `stream`.
  unsigned read(CUdeviceptr address);
  void write(CUdeviceptr address, unsigned value);

  CUgraph make_graph();
  CUgraph capture(const std::function<void()>& body);
  CUresult end_capture();  // and destroy the graph
  CUgraphExec instantiate(CUgraph graph, unsigned long long flags = 0);
  unsigned run(CUgraphExec exec);  // returns the word
  CUgraphNode add_append(CUgraph graph, unsigned digit, const std::vector<CUgraphNode>& after = {});
  static CUDA_KERNEL_NODE_PARAMS node_parameters(CUfunction kernel, word_arguments& arguments);
  static std::vector<CUgraphNode> nodes_of(CUgraph graph);
  static CUgraphNodeType type_of(CUgraphNode node);

  static CUmemAllocationProp device_memory(CUmemAllocationHandleType exportable = CU_MEM_HANDLE_TYPE_NONE);
  static std::size_t granule();
  static CUmemGenericAllocationHandle create_granule(const CUmemAllocationProp& properties = device_memory());
  static void set_access(CUdeviceptr address, std::size_t bytes,
                         CUmemAccess_flags flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE, CUdevice device = 0);
  CUdeviceptr reserve(std::size_t bytes, CUdeviceptr hint = 0);
  // Maps a granule for reading and writing, and releases its handle.
  void map_granule(CUdeviceptr address, CUmemGenericAllocationHandle handle = create_granule());

  CUcontext context = nullptr;
  CUmodule module = nullptr;
  CUfunction store = nullptr;
  CUfunction append = nullptr;
  CUstream stream = nullptr;
  CUdeviceptr word = 0;  // the start of 256 bytes

 private:
  const void* image_ = nullptr;
  std::vector<std::function<void()>> cleanups_;
};

}  // namespace medusa::self_test
