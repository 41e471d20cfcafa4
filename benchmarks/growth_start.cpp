// A start in which one quantity is large: stages, buffers, rows or the bytes of a value. The growth
// benchmarks time this program from outside, under `medusa capture` and under `medusa run`.
#include <medusa/medusa.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "benchmarks/gpu.hpp"
#include "benchmarks/program_main.hpp"

extern "C" const unsigned char bench_image[];

namespace medusa::bench {
namespace {

constexpr std::size_t buffer_bytes = 512;

void require(medusa_status status) {
  if (status != MEDUSA_OK) fail("a call to Medusa failed with status {}: {}", +status, medusa_last_error());
}

// Returns whether the stage was restored. A start from an archive fails unless it was, since that would time
// something else.
bool stage(const std::string& name, const std::function<void()>& work) {
  int restored = 0;
  medusa_mode mode = MEDUSA_MODE_NORMAL;
  require(medusa_get_mode(&mode));
  require(medusa_stage_begin(name.c_str(), &restored));
  if (restored == 0 && mode != MEDUSA_MODE_RECORD) fail("stage {} was not restored", name);
  if (restored == 0) work();
  require(medusa_stage_end(1));
  return restored != 0;
}

// Otherwise a short start would exit before the background thread had built its graphs.
void wait_for_graphs(std::size_t count) {
  CUgraphExec exec = nullptr;
  for (std::size_t i = 0; i < count; ++i) require(medusa_get_graph(std::to_string(i).c_str(), &exec));
}

class engine {
 public:
  engine() {
    CUmodule module = nullptr;
    BENCH_CUDA(cuModuleLoadData, &module, bench_image);
    BENCH_CUDA(cuModuleGetFunction, &kernel_, module, "quantize");
  }

  // Each stage comes after a new named buffer and a new config key. It keeps a buffer of its own, half of
  // which is scratch, and has a graph that uses both buffers.
  void many_stages(std::size_t count) const {
    bool restored = false;
    for (std::size_t i = 0; i < count; ++i) {
      const std::string name = std::to_string(i);
      const CUdeviceptr earlier = named_buffer(name, buffer_bytes);
      require(medusa_set_config(name.c_str(), "set"));
      restored = stage(name, [&] {
        const CUdeviceptr own = named_buffer("own " + name, buffer_bytes);
        require(medusa_mark_scratch(own + buffer_bytes / 2, buffer_bytes / 2));
        put_graph(name, {earlier, own});
      });
    }
    if (restored) wait_for_graphs(count);
  }

  // Half of the buffers come before the stage, and half from it, each of those with a value that points at
  // it. Freed buffers leave gaps that are too small for the later ones. Every twenty buffers have a graph.
  void many_buffers(std::size_t count) const {
    std::vector<CUdeviceptr> earlier;
    std::vector<CUdeviceptr> temporary;
    for (std::size_t i = 0; i < count / 2; ++i) {
      earlier.push_back(named_buffer(std::to_string(i), buffer_bytes));
      temporary.push_back(allocate(buffer_bytes / 2));
    }
    for (const CUdeviceptr one : temporary) BENCH_CUDA(cuMemFree, one);
    const bool restored = stage("buffers", [&] {
      std::vector<CUdeviceptr> used;
      for (std::size_t i = 0; i < earlier.size(); ++i) {
        const std::string name = "own " + std::to_string(i);
        const CUdeviceptr own = named_buffer(name, 2 * buffer_bytes);
        require(medusa_put_value(name.c_str(), &own, sizeof own));
        used.insert(used.end(), {earlier[i], own});
        if (used.size() == 20) put_graph(std::to_string(i / 10), std::exchange(used, {}));
      }
    });
    if (restored) wait_for_graphs(count / 20);
  }

  // The stage fills one column of an earlier table, and copies another column from a second table.
  void many_rows(std::size_t count) const {
    constexpr std::size_t pitch = 16;
    const CUdeviceptr table = named_buffer("table", count * pitch);
    const CUDA_MEMCPY2D column{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                               .srcDevice = named_buffer("source", count * pitch),
                               .srcPitch = pitch,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = table + 8,
                               .dstPitch = pitch,
                               .WidthInBytes = 4,
                               .Height = count};
    stage("rows", [&] {
      BENCH_CUDA(cuMemsetD2D32Async, table, pitch, 1, 1, count, stream_);
      BENCH_CUDA(cuMemcpy2DUnaligned, &column);
    });
  }

  // The value holds token ids. Any two of those side by side look like an address.
  void large_value(std::size_t bytes) const {
    static_cast<void>(named_buffer("weights", buffer_bytes));
    stage("value", [&] {
      std::vector<std::uint32_t> ids(bytes / sizeof(std::uint32_t));
      for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = 1 + i * 7919 % 31999;
      require(medusa_put_value("ids", ids.data(), bytes));
    });
  }

 private:
  [[nodiscard]] CUdeviceptr named_buffer(const std::string& name, std::size_t bytes) const {
    const CUdeviceptr address = allocate(bytes);
    BENCH_CUDA(cuMemsetD8Async, address, 1, bytes, stream_);
    require(medusa_name_buffer(name.c_str(), address, bytes));
    return address;
  }

  // The graph has a node for each buffer, which changes the buffer's first word.
  void put_graph(const std::string& key, const std::vector<CUdeviceptr>& buffers) const {
    BENCH_CUDA(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_GLOBAL);
    for (CUdeviceptr sum : buffers) {
      std::uint64_t number = 1;
      std::array<void*, 3> arguments{&sum, &number, &number};
      BENCH_CUDA(cuLaunchKernel, kernel_, 1, 1, 1, 1, 1, 1, 0, stream_, arguments.data(), nullptr);
    }
    CUgraph graph = nullptr;
    BENCH_CUDA(cuStreamEndCapture, stream_, &graph);
    require(medusa_put_graph(key.c_str(), graph, 0));
    BENCH_CUDA(cuGraphDestroy, graph);
  }

  CUstream stream_ = open_gpu();
  CUfunction kernel_ = nullptr;
};

void run(const std::vector<std::string>& words) {
  const std::map<std::string, void (engine::*)(std::size_t) const> quantities{
      {"stages", &engine::many_stages},
      {"buffers", &engine::many_buffers},
      {"rows", &engine::many_rows},
      {"value bytes", &engine::large_value}};
  if (words.size() != 3 || !quantities.contains(words[1]))
    fail("usage: bench_growth_start stages|buffers|rows|'value bytes' AMOUNT");
  (engine().*quantities.at(words[1]))(std::stoul(words[2]));

  medusa_mode mode = MEDUSA_MODE_NORMAL;
  require(medusa_get_mode(&mode));
  require(medusa_ready());
  if (mode == MEDUSA_MODE_RECORD || mode == MEDUSA_MODE_CHECK) pause();  // until `medusa capture` stops it
}

}  // namespace
}  // namespace medusa::bench

int main(int count, char** arguments) {
  return medusa::bench::program_main(count, arguments, medusa::bench::run);
}
