#include "cli/self_test/child.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "cli/output.hpp"
#include "cli/process_tree.hpp"
#include "cli/supervisor.hpp"
#include "self_test/protocol.hpp"
#include "support/error.hpp"
#include "support/file.hpp"

namespace medusa::cli {
namespace {

// Removes the text up to the separator, or all if there is none, and returns it.
std::string take_until(char separator, std::string_view& text) {
  const std::string taken(text.substr(0, text.find(separator)));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

child_output parse(std::string_view out, std::string_view err = {}) {
  constexpr std::string_view log_prefix = "medusa: ";
  child_output parsed;
  while (!out.empty()) {
    const std::string line = take_until('\n', out);
    if (line.starts_with(self_test::protocol::prefix)) {
      std::string_view fields = std::string_view(line).substr(self_test::protocol::prefix.size());
      parsed.messages.push_back({take_until('\t', fields), take_until('\t', fields), std::string(fields)});
    } else if (!line.empty()) {
      parsed.out.push_back(line);
    }
  }
  while (!err.empty()) {
    const std::string line = take_until('\n', err);
    if (line.starts_with(log_prefix)) {
      parsed.log.push_back(line.substr(log_prefix.size()));
    } else if (!line.empty()) {
      parsed.other.push_back(line);
    }
  }
  return parsed;
}

void redirect(int number, const file& target) {
  if (dup2(target.number(), number) < 0) fail_with_errno("dup2");
}

}  // namespace

child_output run_child(const std::vector<std::string>& command, const std::string& folder, double patience) {
  const file in("/dev/null", O_RDONLY);
  const file out(folder + "/out", O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0600);
  const file err(folder + "/err", O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0600);
  process_tree tree;
  tree.start(command, [&] {
    redirect(STDIN_FILENO, in);
    redirect(STDOUT_FILENO, out);
    redirect(STDERR_FILENO, err);
    const rlimit no_core_files{};
    setrlimit(RLIMIT_CORE, &no_core_files);
  });

  progress silence;
  std::size_t heard = 0;
  while (!tree.ending() && silence.seconds() < patience) {
    stop_if_asked(std::chrono::milliseconds(100));
    const std::size_t count = parse(read_whole_file(out.path())).messages.size();
    if (std::exchange(heard, count) != count) silence = {};
  }
  const std::optional<int> ending = tree.ending();
  // What the processes say as they are stopped would hide the cause, so their output is read first.
  child_output result = parse(read_whole_file(out.path()), read_whole_file(err.path()));
  if (tree.stop()) fail("interrupted");
  if (ending != 0)
    result.problem = ending ? ending_text(*ending) : fmt::format("made no progress for {} s", patience);
  return result;
}

}  // namespace medusa::cli
