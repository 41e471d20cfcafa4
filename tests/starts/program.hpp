// A small engine, for tests to script. It runs in a process of its own, with or without Medusa, and
// prints what it computes. Any failure ends it with a message and a status of 1.
#pragma once

#include <cuda.h>
#include <medusa/medusa.h>

#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tests/starts/kernels.hpp"

extern "C" const unsigned char starts_fatbin[];
extern "C" const unsigned long long starts_fatbin_size;
extern "C" const unsigned char starts_ptx[];
extern "C" const unsigned char starts_rebuilt_fatbin[];
extern "C" const unsigned long long starts_rebuilt_fatbin_size;

// For calls of the driver, Medusa and NCCL, which all return 0 on success.
#define MUST(call) ::medusa::testing::must(static_cast<int>(call), #call, __FILE__, __LINE__)
#define MUST_HOLD(condition) ::medusa::testing::must((condition) ? 0 : 1, #condition, __FILE__, __LINE__)

namespace medusa::testing {

constexpr std::size_t buffer_bytes = words * sizeof(unsigned);
constexpr std::size_t two_mebibytes = 2 << 20;

void must(int status, const char* call, const char* file, int line);

template <typename T = unsigned>
T* as_pointer(CUdeviceptr address) {
  return reinterpret_cast<T*>(address);
}
inline CUdeviceptr as_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// Everything that the driver's getters tell of a graph. A pointer shows as its place in its allocation.
[[nodiscard]] std::string describe_graph(CUgraph graph);

class program {
 public:
  explicit program(std::string variant) : variant_(std::move(variant)) {}

  // Tests start one script in several variants.
  [[nodiscard]] bool is(const std::string& variant) const { return variant_ == variant; }
  [[nodiscard]] const std::string& variant() const { return variant_; }

  // Makes the primary context current, with a stream, and the kernels loaded unless `image` is null.
  void start(const void* image = starts_fatbin, CUdevice device = 0);
  // Forks into ranks. Call it before `start`.
  void become_ranks(int size);
  std::string gather(const void* bytes, std::size_t size);
  [[nodiscard]] int finish();  // the exit status

  // Its first words count up from `first`.
  CUdeviceptr buffer(unsigned first, std::size_t bytes = buffer_bytes);
  void fill(CUdeviceptr address, unsigned first);
  [[nodiscard]] CUfunction function(const char* name) const;
  [[nodiscard]] CUdeviceptr global(const char* name) const;

  template <typename... Arguments>
  void launch(CUfunction kernel, Arguments... arguments) {
    std::vector<void*> pointers{&arguments...};
    MUST(cuLaunchKernel(kernel, 1, 1, 1, words, 1, 1, 0, stream, pointers.data(), nullptr));
  }
  template <typename... Arguments>
  void launch(const char* name, Arguments... arguments) {
    launch(function(name), arguments...);
  }
  void mix(CUdeviceptr out, CUdeviceptr in, unsigned addend = 1) { launch("mix", out, in, addend); }

  // Returns whether it was restored, in which case `work` is skipped.
  bool stage(const char* name, const std::function<void()>& work);
  CUgraph capture(const std::function<void()>& work);
  void put(const std::string& key, const std::function<void()>& work) { put(key, capture(work)); }
  void put(const std::string& key, CUgraph graph, unsigned long long flags = 0);
  void put_address(const std::string& key, CUdeviceptr address);

  // These get what this start made, or else what Medusa restored. `run` prints the graph too.
  CUgraphExec exec(const std::string& key);
  void run(const std::string& key);
  void run_undescribed(const std::string& key);
  CUdeviceptr address(const std::string& key);
  void destroy_graphs();  // those that this start made

  void print(const std::string& line) const;
  void show(CUdeviceptr address, std::size_t bytes = buffer_bytes);

  CUcontext context = nullptr;
  CUstream stream = nullptr;
  CUmodule module = nullptr;
  int rank = 0;
  int world_size = 1;

 private:
  struct meeting;
  std::string variant_;
  meeting* meeting_ = nullptr;
  std::vector<int> children_;
  std::map<std::string, CUgraph> graphs_;
  std::map<std::string, CUgraphExec> execs_;
  std::map<std::string, CUdeviceptr> addresses_;
};

// A function of the emulator's, which the real driver lacks.
[[nodiscard]] void* emulator_function(const char* name);
[[nodiscard]] unsigned long long live_count(const char* kind);
[[nodiscard]] unsigned long long call_count(const char* function);

}  // namespace medusa::testing
