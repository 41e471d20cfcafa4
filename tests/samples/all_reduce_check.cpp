// all_reduce_check RANKS one-shot|two-shot|nccl
//
// Checks the sample engine's all-reduce in every format, eagerly and in graphs, on every rank. The
// terms are small whole numbers, so each sum is exact.
#include <algorithm>

#include "samples/llm/log.hpp"
#include "samples/llm/parallel/all_reduce.hpp"
#include "samples/llm/parallel/rank_group.hpp"
#include "tests/samples/model_folder.hpp"

namespace medusa::llm {
namespace {

// Fewer packs than ranks, a count that no rank count divides, and more than one for each thread.
constexpr std::size_t sizes[] = {16, 16 * 301, 16 * 8209};
constexpr std::size_t largest = std::ranges::max(sizes);

float term(std::size_t index, int rank, int round) {
  return static_cast<float>((index * 7 + index / 31 + (rank + 1) * (round + 3)) % 31) - 15;
}

class checker {
 public:
  checker(rank_group& group, const std::string& kind) : group_(group), gpu_(group.rank()) {
    const std::size_t two_shot_bytes = kind == "two-shot" ? 0 : SIZE_MAX;
    reducer_ = kind == "nccl" ? make_nccl_all_reduce(group, true)
                              : make_custom_all_reduce(group, {largest, 16, two_shot_bytes}, stream_.get());
  }

  void check_sums(std::size_t bytes, number_format format) {
    const CUdeviceptr input = memory_.address() + 16 * (round_ + group_.rank());  // peers' offsets differ
    const auto enqueue = [&] { reducer_->enqueue(input, output_.address(), bytes, format, stream_.get()); };
    run_round(input, bytes, format, enqueue);

    CUgraph graph = nullptr;
    CUgraphExec exec = nullptr;
    LLM_CUDA(cuStreamBeginCapture, stream_.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    enqueue();
    LLM_CUDA(cuStreamEndCapture, stream_.get(), &graph);
    const owned_graph graph_owner(graph);
    LLM_CUDA(cuGraphInstantiate, &exec, graph, 0);
    const owned_exec exec_owner(exec);
    reducer_->register_captured_inputs(stream_.get());
    run_round(input, bytes, format, [&] { LLM_CUDA(cuGraphLaunch, exec, stream_.get()); });
  }

  void finish() {
    group_.barrier();
    reducer_->disconnect();
    if (group_.rank() == 0) fmt::print("{} sums are right\n", round_);
  }

 private:
  template <typename Reduce>
  void run_round(CUdeviceptr input, std::size_t bytes, number_format format, const Reduce& reduce) {
    std::vector<float> own(bytes / size_of(format));
    std::vector<float> expected(own.size());
    for (std::size_t i = 0; i < own.size(); ++i) {
      own[i] = term(i, group_.rank(), round_);
      for (int rank = 0; rank < group_.size(); ++rank) expected[i] += term(i, rank, round_);
    }
    std::string data = testing::to_bytes(own, format);
    upload(input, data.data(), bytes, stream_.get());
    reduce();
    LLM_CUDA(cuStreamSynchronize, stream_.get());
    LLM_CUDA(cuMemcpyDtoH, data.data(), output_.address(), bytes);
    if (to_floats(data, format) != expected)
      fail("round {}, {} bytes of {}, is wrong", round_, bytes, name_of(format));
    ++round_;
  }

  rank_group& group_;
  gpu gpu_;
  owned_stream stream_ = create_stream();
  device_buffer memory_{largest + 1024};
  device_buffer output_{largest};
  std::unique_ptr<all_reduce> reducer_;
  int round_ = 0;
};

void check_everything(const std::vector<std::string>& arguments) {
  rank_settings settings{.ranks = std::stoi(arguments.at(arguments.size() - 2))};
  if (arguments.at(1) == "--rank") {
    settings.rank = std::stoi(arguments.at(2));
    settings.channel = std::stoi(arguments.at(4));
  }
  rank_group group(settings, arguments);
  checker ranks(group, arguments.back());
  for (const number_format format : {number_format::bf16, number_format::fp16, number_format::fp32}) {
    for (const std::size_t bytes : sizes) ranks.check_sums(bytes, format);
  }
  ranks.finish();
  group.leave();
}

}  // namespace
}  // namespace medusa::llm

int main(int count, char** arguments) {
  try {
    medusa::llm::check_everything({arguments, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    medusa::llm::log_line(error.what());
    return 1;
  }
}
