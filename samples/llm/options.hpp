// The command line.
#pragma once

#include <string>
#include <vector>

#include "samples/llm/engine/settings.hpp"
#include "samples/llm/model/tiny_model.hpp"
#include "samples/llm/parallel/rank_group.hpp"

namespace medusa::llm {

struct options {
  std::string model;
  tiny_settings tiny;
  engine_settings engine;
  rank_settings ranks;

  std::vector<std::string> prompts;
  bool chat = false;
  int max_tokens = 32;
  int workload_steps = 0;
  bool json = false;
  int port = 8000;
  bool wait_to_start = false;

  [[nodiscard]] bool serves() const { return prompts.empty() && workload_steps == 0; }
};

// Exits after --help, and with status 2 after a mistake.
[[nodiscard]] options parse_options(int count, const char* const* arguments);

}  // namespace medusa::llm
