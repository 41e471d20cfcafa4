// Sums a buffer over all ranks, eagerly or under stream capture.
#pragma once

#include <memory>
#include <vector>

#include "samples/llm/driver.hpp"
#include "samples/llm/model/checkpoint.hpp"

namespace medusa::llm {

class rank_group;

// Every call but the two on the cursor is collective.
class all_reduce {
 public:
  virtual ~all_reduce() = default;

  // `bytes` is a multiple of 16, and the buffers do not overlap.
  virtual void enqueue(CUdeviceptr input, CUdeviceptr output, std::size_t bytes, number_format format,
                       CUstream stream) = 0;

  // Call this between capturing graphs and launching them.
  virtual void register_captured_inputs(CUstream /*stream*/) {}

  // The only host state that capturing advances.
  [[nodiscard]] virtual int cursor() const { return 0; }
  virtual void set_cursor(int /*cursor*/) {}

  [[nodiscard]] virtual std::vector<buffer_description> buffers() const { return {}; }

  // After this, ranks may free the buffers that they have shared.
  virtual void disconnect() {}
};

struct custom_all_reduce_limits {
  std::size_t bytes = 0;           // of one call
  std::size_t captured_calls = 0;  // in all graphs together
  std::size_t two_shot_bytes = 0;  // calls of this size or more use the two-shot kernel
};

[[nodiscard]] std::unique_ptr<all_reduce> make_custom_all_reduce(rank_group& group,
                                                                 const custom_all_reduce_limits& limits,
                                                                 CUstream stream);
[[nodiscard]] std::unique_ptr<all_reduce> make_nccl_all_reduce(rank_group& group, bool ranks_share_a_gpu);

}  // namespace medusa::llm
