// All-reduce latency: eager, in a graph captured now, and in a graph that Medusa restored.
#include <algorithm>

#include "evaluation/json.hpp"
#include "evaluation/live/experiments.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

struct benchmark {
  const engine& tested;
  std::string backend;
  int ranks;
  experiment_results& into;

  [[nodiscard]] std::string title() const { return fmt::format("{} all-reduce on {} ranks", backend, ranks); }

  // Ranks that share a GPU take turns on it, so their times say nothing about an interconnect.
  [[nodiscard]] std::string device() const {
    const machine& host = tested.host;
    std::string name = host.device;
    if (host.emulated && name.find("emulated") == std::string::npos) name += " (emulated)";
    return ranks <= host.gpus ? name : fmt::format("{} (ranks share {})", name, count_text(host.gpus, "GPU"));
  }

  void add_row(const char* form, double elements, double milliseconds) const {
    cells row{"Medusa",
              MEDUSA_VERSION,
              device(),
              "all_reduce",
              fmt::format("Medusa_{}_{}", backend, form),
              "float16",
              number_text(ranks),
              number_text(elements),
              number_text(milliseconds),
              fmt::format("medusa_{}_{}", backend, form)};
    std::string& text = into.files["allreduce.csv"];
    if (text.empty()) text = header_line(allreduce_sheet, row.size());
    text += csv_line(row);
    row.push_back(machine{.device = device(), .emulated = tested.host.emulated}.origin());
    into.found.rows[&allreduce_sheet].push_back(std::move(row));
  }

  // The program prints a JSON object for each size, among the lines of its log.
  void run(const std::string& command, bool restored) const {
    std::string output =
        run_command(tested.harness, command, "the " + title(), tested.settings.timeout).output;
    for (std::size_t length = 0; (length = output.find('\n')) != std::string::npos;
         output.erase(0, length + 1)) {
      if (!output.starts_with("{\"elements\"")) continue;
      const json_document line(output.substr(0, length));
      if ((line.dump("/restored") == "true") != restored) fail("the {} did not restore", title());
      const double elements = line.number("/elements").value();
      if (!restored) add_row("eager", elements, line.number("/eager_ms").value());
      add_row(restored ? "restored" : "graph", elements, line.number("/graph_ms").value());
    }
  }
};

}  // namespace

void run_allreduce(engine& tested, const allreduce_settings& settings, experiment_results& into) {
  const std::string medusa = tested.program("medusa");
  const std::string archive = shell_word(tested.settings.archive);
  for (const std::string& backend : settings.backends) {
    for (const int ranks : settings.ranks) {
      std::string command = fmt::format("{} {} {} {}", tested.program("medusa-sample-all-reduce"), backend,
                                        ranks, settings.repeats);
      for (const int size : settings.sizes) command += fmt::format(" {}", size);
      const benchmark each{tested, backend, ranks, into};
      tested.harness.announce(each.title());
      try {
        each.run(command, false);
        run_command(tested.harness,
                    fmt::format("{} capture --no-check -o {} -- {}", medusa, archive, command),
                    "the capture of the " + each.title(), tested.settings.timeout);
        each.run(fmt::format("{} run {} --strict -- {}", medusa, archive, command), true);
      } catch (const interruption&) {
        throw;
      } catch (const error& problem) {
        into.failures.emplace_back(problem.what());
      }
    }
  }
}

}  // namespace medusa::eval
