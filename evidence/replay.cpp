#include "evidence/replay.hpp"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "runtime/rows.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t budget_bytes = 8 << 20;  // for whole buffers, and as much again for windows
// Two runs show within one start whether a graph writes other bytes each time, as it may with float atomics.
constexpr int runs = 2;
constexpr std::uint64_t most_microseconds = 30'000'000;
// A stage may have thousands of graphs, each with buffers of its own. So a replay examines only this many of
// the buffers that its graph does not point into.
constexpr std::size_t most_indirect_buffers = 64;

// Returns the stage's buffers that the graph points into, or at the end of. A buffer may repeat.
std::vector<range> buffers_pointed_at(const stage_reach& stage, const graph_reading& graph) {
  std::vector<range> found;
  for (const auto* pointers : {&graph.pointers, &graph.possible_pointers}) {
    for (const std::uint64_t pointer : *pointers) {
      const auto next = std::ranges::upper_bound(stage.buffers, pointer, {}, &range::address);
      if (next != stage.buffers.begin() && pointer <= next[-1].end()) found.push_back(next[-1]);
    }
  }
  return found;
}

// The buffers that no graph points into come first, and then the smallest.
std::vector<range> choose_indirect_buffers(const stage_reach& stage,
                                           const std::vector<const graph_reading*>& graphs) {
  if (stage.buffers.size() <= most_indirect_buffers) return stage.buffers;
  std::set<std::uint64_t> pointed_at;
  for (const graph_reading* graph : graphs) {
    for (const range& buffer : buffers_pointed_at(stage, *graph)) pointed_at.insert(buffer.address);
  }
  std::vector<range> chosen(most_indirect_buffers);
  const auto rank = [&](const range& one) {
    return std::tuple(pointed_at.contains(one.address), one.size, one.address);
  };
  std::ranges::partial_sort_copy(stage.buffers, chosen, {}, rank, rank);
  return chosen;
}

range_set memory_to_copy(const memory_survey& survey, const stage_reach& stage, const graph_reading& graph) {
  std::vector<range> wholes = buffers_pointed_at(stage, graph);
  std::ranges::copy(stage.indirect_buffers, std::back_inserter(wholes));
  for (const module_pointer& module : stage.modules)
    std::ranges::copy(survey.globals_of(module), std::back_inserter(wholes));
  std::ranges::sort(wholes, {}, [](const range& one) { return std::pair(one.size, one.address); });
  wholes.erase(std::ranges::unique(wholes).begin(), wholes.end());
  range_set chosen;
  std::uint64_t left = budget_bytes;
  for (const range& whole : wholes) {
    if (whole.size > left) break;
    left -= whole.size;
    chosen.add(whole);
  }
  std::vector<std::uint64_t> others;
  for (const auto* pointers : {&graph.pointers, &graph.possible_pointers})
    std::ranges::copy_if(*pointers, std::back_inserter(others),
                         [&](auto one) { return !chosen.covers({one, 1}); });
  for (const std::uint64_t pointer : others) {
    if (const holder* target = survey.at(pointer))
      chosen.add({pointer, std::min(round_up(budget_bytes / others.size() + 1, 256),
                                    target->addresses.end() - pointer)});
  }
  return chosen;
}

// Memory that a replay reads before and after each run.
struct window {
  memory_span span;
  memory_part part;
  std::string original;
  std::string input;  // the original, with zeros for scratch
};

// One copy from the GPU fetches a window together with those that follow it closely, and nothing beyond them.
void limit_reading_ahead(std::vector<window>& windows) {
  constexpr std::uint64_t widest_gap = 4096;
  const memory_part* next = nullptr;
  for (window& one : std::views::reverse(windows)) {
    const std::uint64_t end = one.part.addresses.end();
    const bool is_close = next != nullptr && next->addresses.address - end <= widest_gap;
    one.part.mapped_until = std::min(one.part.mapped_until, is_close ? next->mapped_until : end);
    next = &one.part;
  }
}

// Returns the windows sorted by address.
std::vector<window> read_windows(process_state& process, const memory_survey& survey,
                                 const range_set& chosen) {
  std::vector<window> windows;
  for (const range& addresses : chosen.all()) {
    for (const auto& [owner, part] : survey.inside(addresses))
      windows.push_back({owner->span_of(part.addresses), part});
  }
  limit_reading_ahead(windows);
  memory_reader reader(process.devices);
  for (window& one : windows) {
    one.original = reader.read(one.part);
    one.input.resize(one.original.size());
    for (const range& kept : process.memory.not_scratch(one.part.addresses)) {
      const std::uint64_t offset = kept.address - one.part.addresses.address;
      one.input.replace(offset, kept.size, one.original, offset, kept.size);
    }
  }
  return windows;
}

void write_windows(process_state& process, const std::vector<const window*>& windows,
                   std::string window::* bytes) {
  std::vector<memory_row> rows;
  std::string all;
  for (const window* one : windows) {
    rows.push_back({one->part.addresses, one->part.device, one->part.addresses.address - one->span.offset});
    all += one->*bytes;
  }
  write_rows(process.devices, rows, all);
}

// Combines a digest for each of some windows, in an order that does not depend on their addresses.
digest combine(const std::map<memory_span, digest>& parts) {
  digest whole;
  for (const auto& [span, part] : parts) whole = chain(whole, part.hex());
  return whole;
}

std::string portable(const memory_survey& survey, const window& where, std::string bytes) {
  survey.make_portable(bytes, where.part.addresses.address);
  return bytes;
}

// Covers the changed words and their offsets. The other words are left out, since they may be noise.
digest digest_of_changes(const window& where, const std::string& before, const std::string& after) {
  std::string changes = fmt::format("{} {}", where.span.holder, where.span.offset);
  for (std::uint32_t offset = 0; offset < after.size(); offset += 4) {
    if (before.compare(offset, 4, after, offset, 4) != 0)
      changes.append(reinterpret_cast<const char*>(&offset), sizeof offset).append(after, offset, 4);
  }
  return digest_of(changes);
}

void launch_and_wait(process_state& process, std::uint32_t device, CUgraphExec exec) {
  const context_scope scope(process.devices.context(device));
  CUstream stream = process.devices.stream(device);
  MEDUSA_CUDA(cuGraphLaunch, exec, stream);
  const stopwatch clock;
  CUresult status = CUDA_SUCCESS;
  while ((status = MEDUSA_TRY(cuStreamQuery, stream)) == CUDA_ERROR_NOT_READY) {
    if (clock.microseconds() > most_microseconds) fail("it does not end by itself");
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  check_status("cuGraphLaunch", status);
}

// Reads the windows after a run, adds what was written to `result`, and makes each window that was written
// hold its input again.
void collect_writes(process_state& process, const memory_survey& survey, const std::vector<window>& windows,
                    graph_replayed& result) {
  memory_reader reader(process.devices);
  std::map<memory_span, digest> changes;
  std::map<memory_span, digest> exact_changes;
  std::vector<const window*> written;
  for (const window& one : windows) {
    std::string after = reader.read(one.part);
    if (after == one.input) continue;
    exact_changes[one.span] = digest_of_changes(one, one.input, after);
    changes[one.span] =
        digest_of_changes(one, portable(survey, one, one.input), portable(survey, one, std::move(after)));
    written.push_back(&one);
  }
  write_windows(process, written, &window::input);
  result.outputs.push_back(combine(changes));
  result.exact_outputs.push_back(combine(exact_changes));
}

}  // namespace

std::optional<stage_reach> reach_of(process_state& process, const stage_record& stage,
                                    const std::vector<const graph_reading*>& graphs) {
  const bool has_peers = process.declared.ranks.world_size > 1;
  stage_reach reach{stage.device};
  for (const auto* records : {&stage.dependencies, &stage.allocations}) {
    for (const allocation_record& one : *records) {
      const memory_kind kind = one.key.group.kind;
      if (kind == memory_kind::imported || (has_peers && (one.exported || kind == memory_kind::reservation)))
        return std::nullopt;
      reach.buffers.push_back({one.address, one.key.group.size});
    }
  }
  std::ranges::sort(reach.buffers, {}, &range::address);
  reach.indirect_buffers = choose_indirect_buffers(reach, graphs);
  for (const module_record& record : stage.modules) reach.modules.push_back(process.modules.find(record));
  return reach;
}

bool is_intact(process_state& process, const stage_reach& stage) {
  const auto is_loaded = [&](const module_pointer& one) {
    return one && process.modules.by_handle(one->handle) == one;
  };
  const auto is_live = [&](const range& buffer) {
    const std::optional<allocation> found = process.memory.find(buffer.address);
    return found && found->addresses() == buffer;
  };
  return process.devices.has_context(stage.device) && std::ranges::all_of(stage.modules, is_loaded) &&
         std::ranges::all_of(stage.buffers, is_live);
}

bool is_intact(process_state& process, const graph_reading& graph) {
  return std::ranges::all_of(graph.pointers, [&](std::uint64_t pointer) {
    return process.memory.find(pointer) || process.memory.find(pointer - 1);
  });
}

graph_replayed replay(process_state& process, const memory_survey& survey, const stage_reach& stage,
                      const graph_reading& graph, CUgraphExec exec) {
  const std::vector<window> windows = read_windows(process, survey, memory_to_copy(survey, stage, graph));
  std::map<memory_span, digest> inputs;
  std::map<memory_span, digest> exact_inputs;
  std::vector<const window*> with_scratch;
  for (const window& one : windows) {
    inputs[one.span] = digest_of(portable(survey, one, one.input));
    exact_inputs[one.span] = digest_of(one.input);
    if (one.input != one.original) with_scratch.push_back(&one);
  }
  graph_replayed result{.inputs = combine(inputs), .exact_inputs = combine(exact_inputs)};
  write_windows(process, with_scratch, &window::input);
  for (int run = 0; run < runs; ++run) {
    launch_and_wait(process, stage.device, exec);
    collect_writes(process, survey, windows, result);
  }
  write_windows(process, with_scratch, &window::original);
  return result;
}

}  // namespace medusa
