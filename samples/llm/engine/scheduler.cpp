#include "samples/llm/engine/scheduler.hpp"

#include <algorithm>
#include <numeric>

#include "samples/llm/log.hpp"

namespace medusa::llm {

std::optional<int> completion::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !unread_.empty() || !finish_reason_.empty(); });
  if (unread_.empty()) return std::nullopt;
  const int token = unread_.front();
  unread_.pop_front();
  return token;
}

bool completion::has_unread() const {
  const std::lock_guard lock(mutex_);
  return !unread_.empty();
}

std::string completion::finish_reason() const {
  const std::lock_guard lock(mutex_);
  return finish_reason_;
}

void completion::add(int token) {
  const std::lock_guard lock(mutex_);
  unread_.push_back(token);
  changed_.notify_all();
}

void completion::finish(const char* reason) {
  const std::lock_guard lock(mutex_);
  if (finish_reason_.empty()) finish_reason_ = reason;
  changed_.notify_all();
}

scheduler::scheduler(const engine_settings& settings, const model_config& config, int kv_blocks,
                     step_runner run)
    : settings_(settings),
      config_(config),
      longest_sequence_(
          std::min(settings.context, std::min(kv_blocks, settings.table_width()) * kv_block_tokens)),
      run_(std::move(run)),
      free_blocks_(kv_blocks) {
  std::iota(free_blocks_.begin(), free_blocks_.end(), 0);
}

std::shared_ptr<completion> scheduler::submit(std::vector<int> prompt, int max_tokens, bool ignores_end) {
  if (prompt.empty()) fail("the prompt is empty");
  if (max_tokens < 1) fail("a completion has at least one token");
  if (std::ssize(prompt) + max_tokens > longest_sequence_) {
    fail("{} prompt tokens and {} more exceed the {} that {} holds", prompt.size(), max_tokens,
         longest_sequence_, longest_sequence_ == settings_.context ? "the context" : "the KV cache");
  }
  for (const int token : prompt) {
    if (token < 0 || token >= config_.vocabulary) {
      fail("token {} is not among the model's {}", token, config_.vocabulary);
    }
  }
  auto output = std::make_shared<completion>();
  const int final_length = static_cast<int>(prompt.size()) + max_tokens;
  const std::lock_guard lock(mutex_);
  if (closed_) {
    output->finish("abort");
  } else {
    waiting_.push_back({std::move(prompt), final_length, output, ignores_end});
    arrived_.notify_one();
  }
  return output;
}

int scheduler::unfinished() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(waiting_.size() + running_.size());
}

void scheduler::wait_for_requests() {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [&] { return !waiting_.empty() || !running_.empty(); });
}

void scheduler::advance() {
  admit();
  if (running_.empty()) return;
  const step work = plan();
  deliver(work, run_(work));
  retire();
}

void scheduler::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (const sequence& each : std::exchange(waiting_, {})) each.output->finish("abort");
  for (const sequence& each : std::exchange(running_, {})) each.output->finish("abort");
}

// First come, first served. A sequence gets all the blocks that it may need, so none is ever evicted.
void scheduler::admit() {
  const std::lock_guard lock(mutex_);
  std::erase_if(waiting_, [](const sequence& each) { return !each.output->finish_reason().empty(); });
  while (!waiting_.empty() && std::ssize(running_) < settings_.max_sequences()) {
    const int needed = (waiting_.front().final_length + kv_block_tokens - 1) / kv_block_tokens;
    if (needed > std::ssize(free_blocks_)) return;
    sequence& admitted = running_.emplace_back(std::move(waiting_.front()));
    waiting_.pop_front();
    admitted.blocks.assign(free_blocks_.end() - needed, free_blocks_.end());
    free_blocks_.resize(free_blocks_.size() - needed);
  }
}

// Every sequence gets one token into the step, and prompts share the rest, oldest first.
step scheduler::plan() {
  step work;
  int spare = settings_.max_step_tokens() - static_cast<int>(running_.size());
  for (int row = 0; row < std::ssize(running_); ++row) {
    sequence& each = running_[row];
    const int count = std::min(static_cast<int>(each.tokens.size()) - each.cached, 1 + spare);
    spare -= count - 1;
    for (int i = 0; i < count; ++i, ++each.cached) {
      work.tokens.push_back({.token = each.tokens[each.cached], .position = each.cached, .sequence = row});
    }
    if (each.cached == std::ssize(each.tokens)) {
      work.sampled_rows.push_back(static_cast<int>(work.tokens.size()) - 1);
    }
    work.block_tables.insert(work.block_tables.end(), each.blocks.begin(), each.blocks.end());
    work.block_tables.resize(static_cast<std::size_t>(row + 1) * settings_.table_width());
  }
  return work;
}

void scheduler::deliver(const step& work, const std::vector<int>& sampled) {
  for (std::size_t i = 0; i < sampled.size(); ++i) {
    sequence& each = running_[work.tokens[work.sampled_rows[i]].sequence];
    each.tokens.push_back(sampled[i]);
    each.output->add(sampled[i]);
    if (!each.ignores_end && std::ranges::count(config_.end_tokens, sampled[i]) > 0)
      each.output->finish("stop");
    if (std::ssize(each.tokens) == each.final_length) each.output->finish("length");
  }
}

void scheduler::retire() {
  for (auto each = running_.begin(); each != running_.end();) {
    if (each->output->finish_reason().empty()) {
      ++each;
      continue;
    }
    free_blocks_.insert(free_blocks_.end(), each->blocks.begin(), each->blocks.end());
    each = running_.erase(each);
  }
}

}  // namespace medusa::llm
