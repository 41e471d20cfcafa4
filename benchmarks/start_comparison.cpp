// What capture's comparison costs.
#include <medusa/medusa.h>

#include "benchmarks/start.hpp"
#include "support/file.hpp"

namespace medusa::bench {

void measure_comparison_memory(const start& self) {
  const auto bytes = static_cast<std::size_t>(self.amount) << 20;
  CUdeviceptr weights = 0;
  BENCH_CUDA(cuMemAlloc, &weights, bytes);
  BENCH_CUDA(cuMemsetD8, weights, 1, bytes);
  BENCH_CUDA(cuCtxSynchronize);
  int restored = 0;
  int is_compared = 0;
  medusa_stage_begin("nothing", &restored);
  medusa_stage_end(1);
  medusa_begin_answers(&is_compared);
  if (is_compared == 0) fail("this start is not one that `medusa capture` compares");

  const std::string status = read_whole_file("/proc/self/status");
  const auto kibibytes = [&](std::string_view name) {
    return std::stod(status.substr(status.find(name) + name.size()));
  };
  // Emulated device memory is shared memory of the host's, and is no part of the comparison.
  report("private_bytes", 1024 * (kibibytes("VmHWM:") - kibibytes("RssShmem:") - kibibytes("RssFile:")));
}

}  // namespace medusa::bench
