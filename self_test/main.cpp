// The program that `medusa doctor --self-test` runs. protocol.hpp describes its output.
//
//   self-test list             names every check
//   self-test GROUP CHECK...   runs these checks of one group

#include <medusa/medusa.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "self_test/engine.hpp"
#include "self_test/images.hpp"
#include "self_test/protocol.hpp"

namespace medusa::self_test {
namespace {

using names = std::vector<std::string_view>;

// One write, so that the lines of two ranks do not mix. It begins a new line, in case a library has not ended
// its own.
void say(std::string_view word, std::string_view check, std::string_view text = {}) {
  const std::string line = fmt::format("\n{}{}\t{}\t{}\n", protocol::prefix, word, check, text);
  if (write(STDOUT_FILENO, line.data(), line.size()) < 0) _exit(1);
}

// Runs one step of a check, or of none if `check` is empty. Returns false if it is skipped. A failure ends
// the process at once, since the driver may be in no state to clean up.
bool step(std::string_view check, const std::function<void()>& work) {
  say(protocol::began, check);
  try {
    work();
    return true;
  } catch (const cannot_run& reason) {
    say(protocol::skipped, check, reason.what());
    return false;
  } catch (const std::exception& failure) {
    say(protocol::failed, check, failure.what());
    _exit(1);
  }
}

template <typename Check>
std::vector<Check> joined(std::initializer_list<std::span<const Check>> lists) {
  std::vector<Check> all;
  for (const auto list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

std::vector<contract_check> contract_checks() {
  return joined({memory_contract(), code_contract(), graph_contract()});
}

std::vector<graph_check> graph_checks(std::string_view group) {
  if (group == protocol::stages) return joined({node_checks(), state_checks()});
  return joined({group == protocol::ranks ? rank_checks() : unstaged_checks()});
}

template <typename Check>
std::vector<Check> only(const names& chosen, std::vector<Check> checks) {
  std::erase_if(checks, [&](const Check& one) { return std::ranges::count(chosen, one.name) == 0; });
  return checks;
}

constexpr std::array graph_groups{protocol::stages, protocol::ranks, protocol::unstaged};

void list_checks() {
  const auto list = [](std::string_view group, const auto& checks) {
    for (const auto& one : checks) say(protocol::listed, one.name, fmt::format("{}\t{}", group, one.feature));
  };
  list(protocol::contract, contract_checks());
  for (const std::string_view group : graph_groups) list(group, graph_checks(group));
}

void test_contract(const names& chosen) {
  for (const contract_check& check : only(chosen, contract_checks())) {
    workbench bench;
    step({}, [&] { bench.set_up(portable_ptx()); });
    std::string note;
    const bool ran = step(check.name, [&] { note = check.run(bench); });
    bench.tear_down();
    if (ran) say(protocol::passed, check.name, note);
  }
}

void start_engine(engine& program, std::string_view group) {
  if (group == protocol::ranks) {
    program.become_two_ranks();
    MUST_SUCCEED(cuInit(0));
    needs(workbench::device_count() > 1 ||
              workbench::attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) == CU_COMPUTEMODE_DEFAULT,
          "the GPU's compute mode does not let two processes share it");
  }
  program.set_up(portable_ptx(), program.rank() == 1 && workbench::device_count() > 1 ? 1 : 0);
  MUST_SUCCEED(cuMemsetD8Async(program.word, 0, engine::buffer_bytes, program.stream));
  if (group == protocol::unstaged) return;
  require_medusa(medusa_set_config("program", "self-test"));
  // A capture fails if no stage can be saved, so the program always has one that can.
  program.begin_part("first");
  program.stage([] {});
}

bool run_engine(std::string_view group, const names& chosen) {
  static engine program;
  if (!step({}, [&] { start_engine(program, group); })) return true;
  std::vector<engine::part*> parts;
  for (const graph_check& check : only(chosen, graph_checks(group))) {
    const auto prepare = [&] {
      program.begin_part(check.name);
      check.prepare(program);
    };
    if (step(check.name, prepare)) parts.push_back(&program.current());
  }

  const bool has_stages = group != protocol::unstaged;
  int answers_wanted = 0;
  if (has_stages) step({}, [&] { require_medusa(medusa_begin_answers(&answers_wanted)); });
  for (engine::part* part : parts) {
    step(part->name, [&] {
      const std::string result = program.compute(*part);
      if (answers_wanted != 0)
        require_medusa(
            medusa_put_answer(part->name.c_str(), MEDUSA_ANSWER_BYTES, result.data(), result.size(), 0));
      say(protocol::passed, part->name, result);
    });
  }
  if (has_stages) step({}, [] { require_medusa(medusa_ready()); });
  return program.wait_for_other_rank();
}

int run(const names& words) {
  const std::string_view first = words.empty() ? "" : words.front();
  if (first == "list") {
    list_checks();
  } else if (first == protocol::contract) {
    test_contract(words);
  } else if (std::ranges::count(graph_groups, first) != 0) {
    return run_engine(first, words) ? 0 : 1;
  } else {
    std::fputs("This program is a part of `medusa doctor --self-test`. Run that command.\n", stderr);
    return 2;
  }
  return 0;
}

}  // namespace
}  // namespace medusa::self_test

int main(int count, char** arguments) {
  return medusa::self_test::run({arguments + (count > 0 ? 1 : 0), arguments + count});
}
