// Continuous batching: requests join and leave the batch between steps.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "samples/llm/engine/settings.hpp"
#include "samples/llm/engine/step.hpp"
#include "samples/llm/model/config.hpp"

namespace medusa::llm {

// A request's tokens on their way from the engine's thread to the thread that asked.
class completion {
 public:
  // Waits for the next token. Nothing means that the completion has ended.
  [[nodiscard]] std::optional<int> next();

  [[nodiscard]] bool has_unread() const;

  // Empty until the end, and then "stop", "length" or "abort".
  [[nodiscard]] std::string finish_reason() const;

  void add(int token);
  void finish(const char* reason);  // The first reason stands. A reader may abort in this way.

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<int> unread_;
  std::string finish_reason_;
};

class scheduler {
 public:
  using step_runner = std::function<std::vector<int>(const step&)>;

  scheduler(const engine_settings& settings, const model_config& config, int kv_blocks, step_runner run);

  // For any thread. `submit` throws if the request could never be served.
  [[nodiscard]] std::shared_ptr<completion> submit(std::vector<int> prompt, int max_tokens,
                                                   bool ignores_end = false);
  [[nodiscard]] int longest_sequence() const { return longest_sequence_; }

  // For the engine's thread.
  [[nodiscard]] int unfinished() const;
  void wait_for_requests();
  void advance();  // by one step
  void close();    // aborts all requests, and later ones too

 private:
  struct sequence {
    std::vector<int> tokens;
    int final_length = 0;
    std::shared_ptr<completion> output;
    bool ignores_end = false;  // goes on past the model's end tokens
    int cached = 0;            // tokens whose keys and values are in the blocks
    std::vector<int> blocks;
  };

  void admit();
  [[nodiscard]] step plan();
  void deliver(const step& work, const std::vector<int>& sampled);
  void retire();

  const engine_settings& settings_;
  const model_config& config_;
  int longest_sequence_;
  step_runner run_;
  std::vector<int> free_blocks_;
  std::vector<sequence> running_;

  mutable std::mutex mutex_;  // guards all below
  std::condition_variable arrived_;
  std::deque<sequence> waiting_;
  bool closed_ = false;
};

}  // namespace medusa::llm
