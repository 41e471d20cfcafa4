// One rank's GPU: starts it up, and runs steps on it. Every call to Medusa is in worker.cpp.
#pragma once

#include <future>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "samples/llm/engine/forward_pass.hpp"
#include "samples/llm/parallel/rank_group.hpp"
#include "samples/llm/stopwatch.hpp"

namespace medusa::llm {

struct worker_report {
  struct stage {
    std::string name;
    bool restored = false;
    double seconds = 0;
  };
  std::string device;
  double setup_seconds = 0;  // until the weights begin to load
  double weights_seconds = 0;
  std::vector<stage> stages;
  int kv_blocks = 0;
  std::int64_t eager_steps = 0;
  std::map<int, std::int64_t> graph_steps;  // by batch size
  std::vector<int> captured_late;           // batch sizes whose restored graph could not be had
};

// Every call but `report` is collective.
class worker {
 public:
  worker(const model& source, const engine_settings& settings, rank_group& group);

  // Tells Medusa that start-up is over, after giving it answers if it asks for them.
  void announce_ready();

  // Returns the successor of each sampled token.
  [[nodiscard]] std::vector<int> run(const step& work);

  void shut_down();

  [[nodiscard]] const worker_report& report() const { return report_; }

 private:
  void join_ranks();
  void allocate_buffers();
  void declare(const std::string& key, const std::string& value);
  void declare_new_buffers();
  [[nodiscard]] std::vector<buffer_description> buffers() const;

  [[nodiscard]] std::future<double> start_loading() const;
  void profile_stage();
  [[nodiscard]] int count_kv_blocks();
  void graphs_stage();
  [[nodiscard]] owned_graph warm_up_and_capture(int batch_size);
  [[nodiscard]] CUgraphExec graph_for(int batch_size);
  void give_answers();

  [[nodiscard]] step largest_step() const;
  [[nodiscard]] step decode_step(step work, int batch_size) const;

  stopwatch age_;
  const model& source_;
  const engine_settings& settings_;
  rank_group& group_;
  model_shard shard_;
  gpu gpu_;
  int ranks_on_this_gpu_ = 1;
  owned_stream stream_;

  std::unique_ptr<device_weights> weights_;
  std::unique_ptr<all_reduce> reducer_;
  std::unique_ptr<forward_pass> pass_;
  device_buffer eager_workspace_;
  device_buffer graph_workspace_;
  std::set<std::string> declared_buffers_;

  std::vector<owned_exec> captured_graphs_;
  std::map<int, CUgraphExec> graphs_;  // by batch size; captured here, or owned by Medusa
  std::int64_t steps_ = 0;
  worker_report report_;
};

}  // namespace medusa::llm
