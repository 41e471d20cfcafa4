// Messages and errors.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string_view>
#include <utility>

namespace medusa::llm {

// Puts the rank into every later line. Call it before starting a thread.
void set_log_rank(int rank);
void log_line(std::string_view text);

template <typename... Arguments>
void log(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  log_line(fmt::format(format, std::forward<Arguments>(arguments)...));
}

template <typename... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw std::runtime_error(fmt::format(format, std::forward<Arguments>(arguments)...));
}

// Runs `work`, and puts `subject` in front of any error that it throws.
template <typename Work>
auto about(std::string_view subject, const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    fail("{}: {}", subject, error.what());
  }
}

}  // namespace medusa::llm
