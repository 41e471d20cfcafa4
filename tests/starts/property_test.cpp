// Random graphs over random allocation histories give the same results restored as live.

#include <array>
#include <random>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

// The variant is "<seed> <drift>". A drift other than 0 seeds extra allocations of the same sizes.
class random_engine {
 public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): each stage seeds it
  explicit random_engine(program& engine) : engine_(engine) {
    std::size_t end = 0;
    seed_ = std::stoul(engine.variant(), &end);
    drift_ = std::stoul(engine.variant().substr(end));
  }

  void run() {
    engine_.start();
    for (unsigned number = 0; number < stages; ++number) {
      random_.seed(seed_ * 100 + number);
      allocate_and_free(number);
      const std::string name = std::to_string(number);
      engine_.stage(name.c_str(), [&] { work(name); });
      kept_.push_back(engine_.address("kept " + name));
    }
    for (unsigned number = 0; number < stages * graphs; ++number)
      engine_.run(std::to_string(number % stages) + '/' + std::to_string(number / stages));
    for (const CUdeviceptr one : kept_) engine_.show(one);
  }

  static constexpr unsigned stages = 3;

 private:
  static constexpr unsigned graphs = 4;
  static constexpr std::array<std::size_t, 5> sizes{256, 260, 4096, two_mebibytes / 2, two_mebibytes + 4};

  unsigned below(std::size_t limit) { return random_() % limit; }
  CUdeviceptr any_kept() { return kept_[below(kept_.size())]; }
  CUdeviceptr any_buffer() {
    const unsigned first = below(1000);
    return engine_.buffer(first, sizes[below(sizes.size())]);
  }

  void allocate_and_free(unsigned number) {
    std::mt19937 drift(drift_ * 100 + number);
    for (int step = 0; step < 12; ++step) {
      if (drift_ != 0 && drift() % 16 == 0)
        strays_.push_back(engine_.buffer(0, sizes[drift() % sizes.size()]));
      (step == 0 || below(3) == 0 ? kept_ : temporaries_).push_back(any_buffer());
      if (!strays_.empty() && drift() % 2 == 0) free_one(strays_, 0);
      if (!temporaries_.empty() && below(2) == 0) free_one(temporaries_, below(temporaries_.size()));
    }
  }

  static void free_one(std::vector<CUdeviceptr>& buffers, unsigned index) {
    MUST(cuMemFree(buffers[index]));
    buffers.erase(buffers.begin() + index);
  }

  void work(const std::string& name) {
    const CUdeviceptr temporary = any_buffer();
    const CUdeviceptr own = any_buffer();
    engine_.mix(own, temporary);
    MUST(cuMemFree(temporary));
    engine_.fill(any_kept() + 128, 7);
    engine_.put_address("kept " + name, own);
    kept_.push_back(own);
    // Graphs come in pairs of one shape.
    for (unsigned i = 0; i < graphs; ++i)
      engine_.put(name + '/' + std::to_string(i), make_graph(std::mt19937(seed_ + i / 2), 2));
    kept_.pop_back();
  }

  // Nodes that touch the same buffer are ordered, so the result is defined. Other edges are random.
  CUgraph make_graph(std::mt19937 shape, int depth) {
    CUgraph graph = nullptr;
    MUST(cuGraphCreate(&graph, 0));
    std::vector<CUgraphNode> nodes;
    CUgraphNode last_to_touch_memory = nullptr;
    for (unsigned count = 1 + shape() % 20; count > 0; --count) {
      const unsigned kind = shape() % (depth > 0 && seed_ % 2 == 0 ? 7 : 6);
      std::vector<CUgraphNode> after;
      for (CUgraphNode earlier : nodes) {
        if (shape() % 6 == 0 || (kind != 0 && earlier == last_to_touch_memory)) after.push_back(earlier);
      }
      nodes.push_back(add_node(graph, kind, after, shape, depth));
      if (kind != 0) last_to_touch_memory = nodes.back();
    }
    return graph;
  }

  CUgraphNode add_node(CUgraph graph, unsigned kind, const std::vector<CUgraphNode>& after,
                       std::mt19937& shape, int depth) {
    CUgraphNode node = nullptr;
    std::array<CUdeviceptr, 3> values{any_kept(), any_kept() + 128, below(100)};
    if (below(8) == 0) values[1] = engine_.global("device_words");
    if (kind == 0) {
      MUST(cuGraphAddEmptyNode(&node, graph, after.data(), after.size()));
    } else if (kind == 1) {
      const CUDA_MEMSET_NODE_PARAMS fill{values[1],      32,           below(200),
                                         1U << below(3), 1 + below(8), 1 + below(4)};
      MUST(cuGraphAddMemsetNode(&node, graph, after.data(), after.size(), &fill, engine_.context));
    } else if (kind == 2) {
      const CUDA_MEMCPY3D copy{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                               .srcDevice = values[0],
                               .srcPitch = 32,
                               .srcHeight = 2,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = values[1],
                               .dstPitch = 32,
                               .dstHeight = 2,
                               .WidthInBytes = 1 + below(32),
                               .Height = 1 + below(2),
                               .Depth = 1 + below(2)};
      MUST(cuGraphAddMemcpyNode(&node, graph, after.data(), after.size(), &copy, engine_.context));
    } else if (kind == 6) {
      MUST(cuGraphAddChildGraphNode(&node, graph, after.data(), after.size(),
                                    make_graph(std::mt19937(shape()), depth - 1)));
    } else {
      std::array<void*, 3> arguments{values.data(), &values[1], &values[2]};
      const CUDA_KERNEL_NODE_PARAMS launch{engine_.function(below(4) == 0 ? "mix_globals" : "mix"),
                                           1,
                                           1,
                                           1,
                                           1 + below(words),
                                           1,
                                           1,
                                           0,
                                           arguments.data()};
      MUST(cuGraphAddKernelNode(&node, graph, after.data(), after.size(), &launch));
    }
    return node;
  }

  program& engine_;
  unsigned seed_ = 0;
  unsigned drift_ = 0;
  std::mt19937 random_;
  std::vector<CUdeviceptr> kept_;
  std::vector<CUdeviceptr> temporaries_;
  std::vector<CUdeviceptr> strays_;
};

TEST(property, a_restore_gives_the_live_results_or_misses) {
  scenario starts([](program& engine) { random_engine(engine).run(); });
  std::map<bool, int> drifted;  // by whether every stage restored
  for (int seed = 1; seed <= 8; ++seed) {
    const std::string name = std::to_string(seed) + ' ';
    EXPECT_THAT(starts.expect_captured(name + '0').err, Not(HasSubstr("warning")));
    const start expected = starts.expect_stages("restored,restored,restored", name + '0');
    for (int drift = 1; drift <= 6; ++drift) {
      const start actual = starts.restore(name + std::to_string(seed * 10 + drift));
      ASSERT_EQ(actual.results, expected.results) << name << drift << '\n' << actual.err;
      ++drifted[actual.stages == expected.stages];
    }
  }
  EXPECT_GT(drifted[true], 5);
  EXPECT_GT(drifted[false], 5);
}

}  // namespace
}  // namespace medusa::testing
