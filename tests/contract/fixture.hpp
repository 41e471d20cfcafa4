// What tests of the driver share. It works on the emulator and on a GPU alike.
#pragma once

#include <cuda.h>
#include <gtest/gtest.h>
#include <semaphore.h>

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "tests/contract/observations.hpp"
#include "tests/support/process.hpp"

extern "C" const unsigned char contract_fatbin[];
extern "C" const unsigned long long contract_fatbin_size;
extern "C" const unsigned char contract_ptx[];

// Makes GoogleTest print statuses by name.
void PrintTo(CUresult status, std::ostream* stream);

// Ends the test if the call fails. It throws, so it works in helpers too.
#define OK(call) ::medusa::testing::require_success(call, #call, __FILE__, __LINE__)

// Runs the rest of the test in a new process, with these changes to its environment.
#define IN_OWN_PROCESS(...)                                                              \
  if (!::medusa::testing::is_child()) {                                                  \
    ::medusa::testing::expect_child_passes(::medusa::testing::environment{__VA_ARGS__}); \
    return;                                                                              \
  }

namespace medusa::testing {

constexpr std::size_t mebibyte = 1 << 20;

void require_success(CUresult status, const char* call, const char* file, int line);

// A child is this program, running only the current test.
[[nodiscard]] bool is_child();
[[nodiscard]] command child_command();
[[nodiscard]] environment child_environment(environment changes);
[[nodiscard]] outcome run_child(const environment& changes = {});
void expect_passed(const outcome& result);
void expect_child_passes(const environment& changes = {});

// Runs the function on a new thread that has this thread's context, and waits for it.
void on_other_thread(const std::function<void()>& body);

// Holds back a stream's later work until it is opened. It opens itself after `seconds`, so that a call
// which waits for the stream against expectation fails a check and does not hang.
class gate {
 public:
  explicit gate(CUstream stream, double seconds = 20);
  ~gate();
  gate(const gate&) = delete;
  gate& operator=(const gate&) = delete;

  void open() { sem_post(&opened_); }
  [[nodiscard]] bool passed() const { return passed_; }

 private:
  CUstream stream_;
  double seconds_;
  sem_t opened_{};
  std::atomic<bool> passed_ = false;
};

// The arguments of the kernels that take an address and a number.
struct word_arguments {
  word_arguments(CUdeviceptr address, unsigned value) : address(address), value(value) {}
  word_arguments(const word_arguments&) = delete;
  word_arguments& operator=(const word_arguments&) = delete;

  CUdeviceptr address;
  unsigned value;
  void* pointers[2] = {&address, &value};
};

// Device 0's primary context is current, with kernels.cu loaded, a non-blocking stream and a zeroed
// word. What the helpers make is destroyed after the test.
class driver_test : public ::testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  void at_end(std::function<void()> action) { cleanups_.push_back(std::move(action)); }

  static int attribute(CUdevice_attribute which);
  static int device_count();
  static std::size_t free_memory();
  CUfunction function(const char* name) const;

  CUdeviceptr allocate(std::size_t bytes);
  unsigned* allocate_pinned(std::size_t bytes);
  CUstream make_stream(unsigned flags = CU_STREAM_NON_BLOCKING);
  CUevent make_event(unsigned flags = CU_EVENT_DISABLE_TIMING);
  CUlibrary load_library(const void* image = contract_fatbin);

  CUresult launch(CUfunction kernel, CUdeviceptr address, unsigned value, CUstream in = nullptr,
                  unsigned shared_bytes = 0);
  CUresult launch_with(CUfunction kernel, std::vector<CUlaunchAttribute> attributes, unsigned blocks = 1);

  // Both wait for the test's stream.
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
  CUdeviceptr word = 0;

 private:
  std::vector<std::function<void()>> cleanups_;
};

}  // namespace medusa::testing
