#include "cli/probe.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "cli/output.hpp"
#include "cli/supervisor.hpp"
#include "support/error.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

constexpr double usual_timeout = 300;
constexpr std::uint64_t most_output_bytes = 64 << 20;

void log_end_of(const file& printed) {
  constexpr std::uint64_t most_shown = 4096;
  const std::uint64_t shown = std::min(printed.size(), most_shown);
  const std::string text = printed.read_at(printed.size() - shown, shown);
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::min(text.find('\n', start), text.size());
    log_line("probe: " + text.substr(start, end - start));
    start = end + 1;
  }
}

}  // namespace

std::string run_probe(const options& chosen, process_tree& tree, const std::string& folder,
                      const char* activity) {
  const file out(folder + "/probe-output", O_RDWR | O_CREAT | O_APPEND, 0600);
  const file errors(folder + "/probe-errors", O_RDWR | O_CREAT | O_APPEND, 0600);
  const pid_t probe = tree.start_beside({"/bin/sh", "-c", chosen.probe}, [&] {
    dup2(file("/dev/null", O_RDONLY).number(), STDIN_FILENO);
    dup2(out.number(), STDOUT_FILENO);
    dup2(errors.number(), STDERR_FILENO);
  });
  const auto give_up = [&](const std::string& what) {
    log_end_of(out);
    log_end_of(errors);
    fail("the probe {} {} while {}", in_quotes(chosen.probe), what, activity);
  };

  const double timeout = chosen.timeout != 0 ? chosen.timeout : usual_timeout;
  progress clock;
  std::optional<int> ending;
  do {
    stop_if_asked(std::chrono::milliseconds(25));
    ending = tree.ending_of(probe);
    if (out.size() + errors.size() > most_output_bytes)
      give_up("printed over " + size_text(most_output_bytes));
    if (!ending && clock.seconds() > timeout)
      give_up(fmt::format("had not ended after {} s (--timeout)", timeout));
    if (clock.is_due())
      log_line(fmt::format("{}: the probe has run for {:.0f} s", activity, clock.seconds()));
  } while (!ending);
  if (*ending != 0) give_up(ending_text(*ending));
  return out.read_at(0, out.size());
}

std::string first_difference(std::string_view first, std::string_view second) {
  constexpr std::size_t context = 30;
  const std::size_t common = std::ranges::mismatch(first, second).in1 - first.begin();
  const std::size_t start = common - std::min(common, context);
  const auto shown = [&](std::string_view text) {
    return in_quotes((start == 0 ? "" : "...") + std::string(text.substr(start, 2 * context)));
  };
  return shown(first) + " and " + shown(second);
}

void require_repeatable_probe(const std::string& first, const std::string& second) {
  if (first == second) return;
  fail(
      "the probe's output does not repeat: two normal starts gave {}. Leave ids and times out of it, and fix "
      "the seed",
      first_difference(first, second));
}

}  // namespace medusa::cli
