// medusa-sample-all-reduce custom|nccl RANKS ROUNDS ELEMENTS...
//
// Times the sample engine's fp16 all-reduce, eagerly and in a graph, and prints a JSON object for each size.
// The graphs are a Medusa stage, so under `medusa run` they are restored ones. `medusa eval allreduce` runs
// it.
#include <algorithm>
#include <bit>
#include <charconv>
#include <cstdio>
#include <map>
#include <medusa/medusa.hpp>

#include "samples/llm/engine/settings.hpp"
#include "samples/llm/log.hpp"
#include "samples/llm/parallel/all_reduce.hpp"
#include "samples/llm/parallel/rank_group.hpp"
#include "samples/llm/stopwatch.hpp"

namespace medusa::llm {
namespace {

// Several calls share each launch and wait, which would otherwise be most of a small call's time.
constexpr int calls_in_a_round = 10;
constexpr std::size_t element_bytes = 2;

struct settings {
  rank_settings ranks;
  std::string backend;
  int rounds = 0;
  std::vector<int> sizes;
};

int number_from(const std::string& text, int least, int most) {
  int value = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (status != std::errc() || end != text.data() + text.size() || value < least || value > most) {
    fail("\"{}\" must be a whole number from {} to {}", text, least, most);
  }
  return value;
}

settings parse(std::vector<std::string> words) {
  settings given;
  if (words.size() > 4 && words[1] == "--rank") {  // rank 0 starts the others so
    given.ranks.rank = number_from(words[2], 1, max_ranks - 1);
    given.ranks.channel = number_from(words[4], 0, INT32_MAX);
    words.erase(words.begin() + 1, words.begin() + 5);
  }
  if (words.size() < 5 || (words[1] != "custom" && words[1] != "nccl")) {
    fail("usage: medusa-sample-all-reduce custom|nccl RANKS ROUNDS ELEMENTS...");
  }
  given.backend = words[1];
  given.ranks.ranks = number_from(words[2], 2, max_ranks);
  given.rounds = number_from(words[3], 1, 10000);
  for (std::size_t i = 4; i < words.size(); ++i) {
    const int size = number_from(words[i], 8, 1 << 29);
    if (size % 8 != 0) fail("{} elements are not a multiple of 8", size);
    if (std::ranges::count(given.sizes, size) == 0) given.sizes.push_back(size);
  }
  return given;
}

// A whole number from 1 to 2048 as fp16, which holds those exactly.
std::uint16_t half_of(unsigned number) {
  const int exponent = static_cast<int>(std::bit_width(number)) - 1;
  return static_cast<std::uint16_t>((exponent + 15) << 10 | ((number << 10 >> exponent) & 0x3ff));
}

class benchmark {
 public:
  benchmark(const settings& given, rank_group& group) : given_(given), group_(group), gpu_(group.rank()) {
    throw_on_error(medusa_set_ranks(group.rank(), group.size(), all_gather_for_medusa, &group));
    std::string config = given.backend;
    for (const int size : given.sizes) config += fmt::format(" {}", size);
    throw_on_error(medusa_set_config("benchmark", config.c_str()));

    const std::size_t bytes = std::ranges::max(given.sizes) * element_bytes;
    input_ = device_buffer(bytes);
    output_ = device_buffer(bytes);
    int gpus = 0;
    LLM_CUDA(cuDeviceGetCount, &gpus);
    const custom_all_reduce_limits limits{bytes, given.sizes.size() * calls_in_a_round,
                                          engine_settings().two_shot_bytes};
    reducer_ = given.backend == "nccl" ? make_nccl_all_reduce(group, gpus < group.size())
                                       : make_custom_all_reduce(group, limits, stream_.get());
    fill(input_, half_of(group.rank() + 1));
    make_graphs();
    group.barrier();
    throw_on_error(medusa_ready());
  }

  void measure(int size) {
    const double eager = time(size, [&] { enqueue_round(size); });
    const double graph = time(size, [&] { LLM_CUDA(cuGraphLaunch, graphs_.at(size), stream_.get()); });
    if (group_.rank() != 0) return;
    const bool is_emulated = gpu_.name().find("emulated") != std::string::npos;
    fmt::print(
        "{{\"elements\": {}, \"eager_ms\": {}, \"graph_ms\": {}, \"restored\": {}, \"emulated\": {}}}\n",
        size, eager, graph, restored_, is_emulated);
    std::fflush(stdout);
  }

  void finish() {
    group_.barrier();
    reducer_->disconnect();
    group_.barrier();
  }

 private:
  void fill(const device_buffer& buffer, std::uint16_t value) const {
    LLM_CUDA(cuMemsetD16Async, buffer.address(), value, buffer.bytes() / element_bytes, stream_.get());
    LLM_CUDA(cuStreamSynchronize, stream_.get());
  }

  void enqueue_round(int size) const {
    for (int call = 0; call < calls_in_a_round; ++call) {
      reducer_->enqueue(input_.address(), output_.address(), size * element_bytes, number_format::fp16,
                        stream_.get());
    }
  }

  void make_graphs() {
    {
      const stage graphs("all-reduce-graphs");
      restored_ = graphs.restored();
      if (restored_) {
        reducer_->set_cursor(get_value<int>("cursor").value());
      } else {
        throw_on_error(medusa_mark_scratch(output_.address(), output_.bytes()));
        for (const buffer_description& buffer : reducer_->buffers()) {
          if (buffer.scratch) throw_on_error(medusa_mark_scratch(buffer.address, buffer.bytes));
        }
        for (const int size : given_.sizes) graphs.put_graph(std::to_string(size), capture(size).get());
        reducer_->register_captured_inputs(stream_.get());
        graphs.put_value("cursor", reducer_->cursor());
      }
    }
    for (const int size : given_.sizes) {
      if (restored_) graphs_[size] = get_graph(std::to_string(size));
      if (graphs_[size] == nullptr) fail("the graph for {} elements: {}", size, medusa_last_error());
    }
  }

  owned_graph capture(int size) {
    enqueue_round(size);  // NCCL connects at a first call, which it cannot do under capture
    LLM_CUDA(cuStreamSynchronize, stream_.get());
    CUgraph captured = nullptr;
    LLM_CUDA(cuStreamBeginCapture, stream_.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    enqueue_round(size);
    LLM_CUDA(cuStreamEndCapture, stream_.get(), &captured);
    owned_graph graph(captured);
    LLM_CUDA(cuGraphInstantiate, &graphs_[size], captured, 0);
    owned_.emplace_back(graphs_[size]);
    return graph;
  }

  // The median round's milliseconds a call, on the slowest rank. The first round warms up, and is checked.
  template <typename Round>
  double time(int size, const Round& round) {
    fill(output_, 0);
    std::vector<double> times;
    for (int i = 0; i <= given_.rounds; ++i) {
      group_.barrier();
      const stopwatch elapsed;
      round();
      LLM_CUDA(cuStreamSynchronize, stream_.get());
      i == 0 ? check_sums(size) : times.push_back(elapsed.seconds() * 1000 / calls_in_a_round);
    }
    std::ranges::sort(times);
    return std::ranges::max(group_.all_gather(&times[times.size() / 2]));
  }

  void check_sums(int size) const {
    std::vector<std::uint16_t> sums(size);
    LLM_CUDA(cuMemcpyDtoH, sums.data(), output_.address(), size * element_bytes);
    if (std::ranges::count(sums, half_of(group_.size() * (group_.size() + 1) / 2)) != size) {
      fail("the sums of {} elements are wrong", size);
    }
  }

  const settings& given_;
  rank_group& group_;
  gpu gpu_;
  owned_stream stream_ = create_stream();
  device_buffer input_;
  device_buffer output_;
  std::unique_ptr<all_reduce> reducer_;
  std::vector<owned_exec> owned_;
  std::map<int, CUgraphExec> graphs_;  // by size; captured here, or owned by Medusa
  bool restored_ = false;
};

void run(const std::vector<std::string>& arguments) {
  const settings given = parse(arguments);
  rank_group group(given.ranks, arguments);
  benchmark timed(given, group);
  for (const int size : given.sizes) timed.measure(size);
  timed.finish();
  group.leave();
}

}  // namespace
}  // namespace medusa::llm

int main(int count, char** arguments) {
  try {
    medusa::llm::run({arguments, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    medusa::llm::log_line(std::string("error: ") + error.what());
    return 1;
  }
}
