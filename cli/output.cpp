#include "cli/output.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "cli/commands.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::cli {

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_with_errno("cannot write to standard output");
  }
}

void print_line(std::string_view line) { print(printable(line) + '\n'); }

int reporting_errors(const std::function<int()>& action) {
  try {
    return action();
  } catch (const std::bad_alloc&) {
    log_line("out of memory");
  } catch (const std::exception& problem) {
    log_line(problem.what());
  }
  return failure_status;
}

bool is_emulated(const machine_record& machine) {
  return strcasestr(machine.gpu.c_str(), "emulated") != nullptr;
}

std::string machine_text(const machine_record& machine) {
  return fmt::format("{} with driver {}", in_quotes(machine.gpu), in_quotes(machine.driver));
}

std::string time_text(std::uint64_t microseconds) {
  const double milliseconds = static_cast<double>(microseconds) / 1000;
  if (milliseconds >= 999.5) return fmt::format("{:.1f} s", milliseconds / 1000);
  return fmt::format("{:.{}f} ms", milliseconds, milliseconds < 9.95 ? 1 : 0);
}

std::string time_text(std::uint64_t microseconds, const machine_record& machine) {
  return time_text(microseconds) + (is_emulated(machine) ? " (emulated)" : "");
}

std::string why_it_always_runs(const stage_entry& stage) {
  return stage.always_runs.empty() ? "the program discarded it" : stage.always_runs;
}

bool progress::is_due() {
  const double now = seconds();
  if (now < next_) return false;
  next_ = now + std::min(now, 30.0);
  return true;
}

double progress::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began_).count();
}

}  // namespace medusa::cli
