#include "samples/llm/engine/worker.hpp"

#include <algorithm>
#include <medusa/medusa.hpp>

#include "samples/llm/engine/fixed_steps.hpp"
#include "samples/llm/log.hpp"
#include "samples/llm/stopwatch.hpp"

namespace medusa::llm {
namespace {

std::string graph_key(int batch_size) { return fmt::format("decode-{}", batch_size); }

template <typename T>
T restored_value(const char* key) {
  const std::optional<T> value = get_value<T>(key);
  if (!value) fail("a restored stage lacks its value \"{}\": {}", key, medusa_last_error());
  return *value;
}

}  // namespace

worker::worker(const model& source, const engine_settings& settings, rank_group& group)
    : source_(source),
      settings_(settings),
      group_(group),
      shard_(shard_of(source.config, group.rank(), group.size())),
      gpu_(group.rank()),
      stream_(create_stream()),
      report_{.device = gpu_.name()} {
  join_ranks();
  allocate_buffers();
  report_.setup_seconds = age_.seconds();
  std::future<double> loaded = start_loading();
  profile_stage();
  pass_->allocate_kv_cache(report_.kv_blocks);
  if (!settings_.eager) graphs_stage();
  group_.set_activity("the loading of weights");
  report_.weights_seconds = loaded.get();
}

void worker::join_ranks() {
  throw_on_error(medusa_set_ranks(group_.rank(), group_.size(), all_gather_for_medusa, &group_));
  const CUuuid own = gpu_.uuid();
  ranks_on_this_gpu_ =
      static_cast<int>(std::ranges::count_if(group_.all_gather(&own), [&](const CUuuid& other) {
        return std::ranges::equal(other.bytes, own.bytes);
      }));
  throw_on_error(medusa_set_config("ranks-on-this-gpu", std::to_string(ranks_on_this_gpu_).c_str()));

  // No stage derives anything from the weights' values, so models of one shape share an archive.
  declare("model", describe(source_.config));
  declare("context", std::to_string(settings_.context));
  declare("profile-tokens", std::to_string(settings_.profile_tokens));
  declare("largest-batch", std::to_string(settings_.max_sequences()));
  declare("memory-fraction", fmt::format("{}", settings_.memory_fraction));
  declare("eager", settings_.eager ? "yes" : "no");
  if (group_.size() > 1) {
    declare("all-reduce", settings_.all_reduce);
    declare("two-shot-bytes", std::to_string(settings_.two_shot_bytes));
  }
}

// A setting that shapes a stage must also be the same on all ranks, or they would wait for each other.
void worker::declare(const std::string& key, const std::string& value) {
  const std::string of_rank_0 = group_.broadcast(value);
  if (value != of_rank_0) fail("{} is \"{}\" here, but \"{}\" on rank 0", key, value, of_rank_0);
  throw_on_error(medusa_set_config(key.c_str(), value.c_str()));
}

void worker::allocate_buffers() {
  weights_ = std::make_unique<device_weights>(source_, shard_);
  declare("weight-format", name_of(weights_->format));
  if (group_.size() > 1 && settings_.all_reduce == "nccl") {
    reducer_ = make_nccl_all_reduce(group_, ranks_on_this_gpu_ > 1);
  } else if (group_.size() > 1) {
    // Two calls a layer, in at most one graph a batch size, which may be restored and then captured.
    const custom_all_reduce_limits limits{
        .bytes = sizeof(float) * settings_.max_step_tokens() * source_.config.width,
        .captured_calls = std::size_t{4} * source_.config.layers * settings_.max_sequences(),
        .two_shot_bytes = settings_.two_shot_bytes};
    reducer_ = make_custom_all_reduce(group_, limits, stream_.get());
  }
  pass_ = std::make_unique<forward_pass>(source_.config, shard_, settings_, *weights_, reducer_.get(),
                                         stream_.get());
  eager_workspace_ = device_buffer(pass_->workspace_bytes(largest_step()));
}

std::vector<buffer_description> worker::buffers() const {
  std::vector<buffer_description> all = weights_->buffers();
  std::ranges::copy(pass_->buffers(), std::back_inserter(all));
  if (reducer_) std::ranges::copy(reducer_->buffers(), std::back_inserter(all));
  all.push_back({"eager-workspace", eager_workspace_.address(), eager_workspace_.bytes(), true});
  return all;
}

void worker::declare_new_buffers() {
  for (const buffer_description& buffer : buffers()) {
    if (!declared_buffers_.insert(buffer.name).second) continue;
    throw_on_error(medusa_name_buffer(buffer.name.c_str(), buffer.address, buffer.bytes));
    if (buffer.scratch) throw_on_error(medusa_mark_scratch(buffer.address, buffer.bytes));
  }
}

// The stages may run on weights that are half loaded, because their results are thrown away.
std::future<double> worker::start_loading() const {
  group_.set_activity("the loading of weights");
  auto loaded = std::async(settings_.async_load ? std::launch::async : std::launch::deferred, [this] {
    const stopwatch elapsed;
    gpu_.make_current();
    weights_->upload_all();
    return elapsed.seconds();
  });
  if (!settings_.async_load) loaded.wait();
  return loaded;
}

void worker::profile_stage() {
  group_.set_activity("stage kv-profile");
  declare_new_buffers();
  const stopwatch elapsed;
  bool restored = false;
  {
    const stage profile("kv-profile");
    restored = profile.restored();
    if (restored) {
      report_.kv_blocks = restored_value<int>("kv-blocks");
    } else {
      report_.kv_blocks = count_kv_blocks();
      profile.put_value("kv-blocks", report_.kv_blocks);
    }
  }
  report_.stages.push_back({"kv-profile", restored, elapsed.seconds()});
}

// Runs the largest step, so that the driver and NCCL take the memory that they take lazily. The KV
// cache gets what is left, up to what a full batch of full contexts can use.
int worker::count_kv_blocks() {
  pass_->write_inputs(largest_step());
  pass_->enqueue(largest_step(), eager_workspace_);
  LLM_CUDA(cuStreamSynchronize, stream_.get());
  group_.barrier();

  std::size_t free = 0;
  std::size_t total = 0;
  LLM_CUDA(cuMemGetInfo, &free, &total);
  const double usable =
      static_cast<double>(free) - static_cast<double>(total) * (1 - settings_.memory_fraction);
  const std::size_t for_graphs =
      settings_.eager ? 0 : pass_->workspace_bytes(decode_step({}, settings_.max_sequences()));
  const double own = (usable / ranks_on_this_gpu_ - static_cast<double>(for_graphs)) /
                     static_cast<double>(pass_->kv_block_bytes());
  const double blocks = std::ranges::min(group_.all_gather(&own));
  if (blocks < 1) {
    fail("no memory is left for the KV cache: {} of {} MiB are free, and --memory-fraction is {}", free >> 20,
         total >> 20, settings_.memory_fraction);
  }
  return static_cast<int>(std::min<double>(blocks, settings_.max_sequences() * settings_.table_width()));
}

void worker::graphs_stage() {
  group_.set_activity("stage decode-graphs");
  std::string sizes;
  for (const int size : settings_.batch_sizes) sizes += fmt::format("{}{}", sizes.empty() ? "" : ",", size);
  declare("batch-sizes", sizes);
  declare("kv-blocks", std::to_string(report_.kv_blocks));
  declare_new_buffers();

  const std::size_t workspace_bytes = pass_->workspace_bytes(decode_step({}, settings_.max_sequences()));
  const stopwatch elapsed;
  bool restored = false;
  {
    const stage graphs("decode-graphs");
    restored = graphs.restored();
    if (restored) {
      graph_workspace_ = device_buffer(restored_value<CUdeviceptr>("graph-workspace"), workspace_bytes);
      if (reducer_) reducer_->set_cursor(restored_value<int>("all-reduce-cursor"));
    } else {
      graph_workspace_ = device_buffer(workspace_bytes);
      throw_on_error(medusa_mark_scratch(graph_workspace_.address(), workspace_bytes));
      for (const int size : settings_.batch_sizes) {
        graphs.put_graph(graph_key(size), warm_up_and_capture(size).get());
      }
      graphs.put_value("graph-workspace", graph_workspace_.address());
      if (reducer_) {
        reducer_->register_captured_inputs(stream_.get());
        graphs.put_value("all-reduce-cursor", reducer_->cursor());
      }
    }
  }
  report_.stages.push_back({"decode-graphs", restored, elapsed.seconds()});
}

owned_graph worker::warm_up_and_capture(int batch_size) {
  const step work = decode_step({}, batch_size);
  pass_->write_inputs(work);
  pass_->enqueue(work, graph_workspace_);
  LLM_CUDA(cuStreamSynchronize, stream_.get());

  // The global mode would forbid calls that the loader's thread makes meanwhile.
  LLM_CUDA(cuStreamBeginCapture, stream_.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  pass_->enqueue(work, graph_workspace_);
  CUgraph captured = nullptr;
  LLM_CUDA(cuStreamEndCapture, stream_.get(), &captured);
  owned_graph graph(captured);

  CUgraphExec exec = nullptr;
  LLM_CUDA(cuGraphInstantiate, &exec, graph.get(), 0);
  graphs_[batch_size] = captured_graphs_.emplace_back(exec).get();
  return graph;
}

// A restored graph is fetched at its first use. If any rank cannot have it, all of them capture it
// now: their all-reduces must be warmed up together, and must name each other's inputs.
CUgraphExec worker::graph_for(int batch_size) {
  if (graphs_.contains(batch_size)) return graphs_[batch_size];
  CUgraphExec restored = get_graph(graph_key(batch_size));
  if (restored == nullptr)
    log("capturing the graph for batch size {} now: {}", batch_size, medusa_last_error());
  const int fetched = restored != nullptr ? 1 : 0;
  if (std::ranges::min(group_.all_gather(&fetched)) == 1) return graphs_[batch_size] = restored;

  std::ignore = warm_up_and_capture(batch_size);
  if (reducer_) reducer_->register_captured_inputs(stream_.get());
  report_.captured_late.push_back(batch_size);
  return graphs_[batch_size];
}

// `medusa capture` compares these between a normal and a restored start. They come from one eager step and
// from one step of each graph, and are not counted in the report.
void worker::give_answers() {
  declare_new_buffers();  // the KV cache is still new if there was no stage for graphs
  for (const buffer_description& buffer : weights_->buffers()) {
    throw_on_error(medusa_mark_weights(buffer.address, buffer.bytes));
  }
  int wanted = 0;
  throw_on_error(medusa_begin_answers(&wanted));
  // Ranks on different hosts have a command each, and a step needs all of them if any one is asked.
  if (std::ranges::max(group_.all_gather(&wanted)) == 0) return;

  const fixed_steps fixed(settings_, source_.config.vocabulary, report_.kv_blocks);
  // The first and last sequences stand for the batch, since reading every row of logits would be slow.
  const auto answer = [&](const std::string& key, const step& work, std::size_t sequences,
                          const device_buffer& workspace, unsigned flags) {
    const std::vector<int> sampled = pass_->read_results(sequences);
    if (wanted == 0) return;
    std::vector<float> numbers;
    for (const std::size_t row : std::set<std::size_t>{0, sequences - 1}) {
      std::ranges::copy(fixed.log_probabilities(pass_->read_logits(work, workspace, row), sampled[row]),
                        std::back_inserter(numbers));
    }
    throw_on_error(medusa_put_answer(key.c_str(), MEDUSA_ANSWER_FLOAT32, numbers.data(),
                                     numbers.size() * sizeof(float), flags));
  };

  const step prefill = fixed.prefill();
  pass_->write_inputs(prefill);
  pass_->enqueue(prefill, eager_workspace_);
  answer("prefill", prefill, prefill.sampled_rows.size(), eager_workspace_, MEDUSA_ANSWER_EAGER);
  if (settings_.eager) return;
  for (const int size : settings_.batch_sizes) {
    const step decode = fixed.decode(size);
    const step work = decode_step(decode, size);
    CUgraphExec graph = graph_for(size);
    pass_->write_inputs(work);
    LLM_CUDA(cuGraphLaunch, graph, stream_.get());
    answer(graph_key(size), work, decode.sampled_rows.size(), graph_workspace_, 0);
  }
}

void worker::announce_ready() {
  group_.set_activity("the end of start-up");
  group_.barrier();
  give_answers();
  throw_on_error(medusa_ready());
  group_.barrier();
  group_.set_activity("the wait for step 1");
}

std::vector<int> worker::run(const step& work) {
  group_.set_activity(fmt::format("step {}", ++steps_));
  const auto size = std::ranges::lower_bound(settings_.batch_sizes, std::ssize(work.tokens));
  if (settings_.eager || !work.only_decodes() || size == settings_.batch_sizes.end()) {
    pass_->write_inputs(work);
    pass_->enqueue(work, eager_workspace_);
    ++report_.eager_steps;
  } else {
    CUgraphExec graph = graph_for(*size);
    pass_->write_inputs(decode_step(work, *size));
    LLM_CUDA(cuGraphLaunch, graph, stream_.get());
    ++report_.graph_steps[*size];
  }
  std::vector<int> tokens = pass_->read_results(work.sampled_rows.size());
  group_.set_activity(fmt::format("the wait for step {}", steps_ + 1));
  return tokens;
}

void worker::shut_down() {
  group_.set_activity("shutdown");
  if (reducer_) reducer_->disconnect();
  group_.barrier();
}

step worker::largest_step() const {
  return padded({}, settings_.max_step_tokens(), settings_.max_sequences(), settings_.table_width());
}

step worker::decode_step(step work, int batch_size) const {
  return padded(std::move(work), batch_size, batch_size, settings_.table_width());
}

}  // namespace medusa::llm
