#include "interpose/session/mode.hpp"

#include <atomic>
#include <cstdlib>

#include "support/settings.hpp"

namespace medusa {
namespace {

constexpr int undecided = -1;
constinit std::atomic<int> decided = undecided;
constinit std::atomic<int> has_journal = undecided;

bool is_set(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0;
}

mode from_environment() {
  if (settings::is_on(settings::disable)) return mode::off;
  if (is_set(settings::archive)) return mode::restore;
  return is_set(settings::journal) ? mode::record : mode::idle;
}

}  // namespace

mode current_mode() noexcept {
  int value = decided.load(std::memory_order_relaxed);
  if (value == undecided)
    decided.store(value = static_cast<int>(from_environment()), std::memory_order_relaxed);
  return static_cast<mode>(value);
}

bool is_capture_start() noexcept {
  int value = has_journal.load(std::memory_order_relaxed);
  if (value == undecided)
    has_journal.store(value = is_set(settings::journal) ? 1 : 0, std::memory_order_relaxed);
  return value != 0 && current_mode() != mode::off;
}

void turn_off() noexcept { decided.store(static_cast<int>(mode::off), std::memory_order_relaxed); }

}  // namespace medusa
