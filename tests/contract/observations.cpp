#include "tests/contract/observations.hpp"

#include <array>
#include <iostream>
#include <mutex>
#include <sstream>
#include <utility>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

// How a line begins, for each kind of observation.
constexpr std::array<std::string_view, 3> labels{"[ OBSERVED ] ", "[    QUIRK ] ", "[     NOTE ] "};
constexpr std::string_view separator = " => ";

std::mutex mutex;
std::vector<observation> made;

void record(observation one) {
  // A child's lines are read by its parent, which then labels them.
  const char* ending = on_emulator() && !is_child() ? " (emulated)\n" : "\n";
  const std::lock_guard lock(mutex);
  std::cout << labels.at(one.kind) << one.question << separator << one.value << ending << std::flush;
  made.push_back(std::move(one));
}

}  // namespace

void observe(const std::string& question, const std::string& answer) {
  record({observation::answer, question, answer});
}
void observe(const std::string& question, CUresult status) {
  observe(question, ::testing::PrintToString(status));
}
void observe(const std::string& question, long long number) { observe(question, std::to_string(number)); }

void observe_quirk(const std::string& name, bool is_present) {
  record({observation::quirk, name, is_present ? "yes" : "no"});
}

void note(const std::string& question, const std::string& value) {
  record({observation::note, question, value});
}
void note(const std::string& question, long long number) { note(question, std::to_string(number)); }

void adopt_observations(const std::string& output) {
  std::istringstream lines(output);
  for (std::string line; std::getline(lines, line);) {
    const std::size_t middle = line.find(separator);
    for (const auto kind : {observation::answer, observation::quirk, observation::note}) {
      if (!line.starts_with(labels.at(kind)) || middle == std::string::npos) continue;
      const std::size_t start = labels.at(kind).size();
      record({kind, line.substr(start, middle - start), line.substr(middle + separator.size())});
    }
  }
}

std::vector<observation> take_observations() {
  const std::lock_guard lock(mutex);
  return std::exchange(made, {});
}

}  // namespace medusa::testing
