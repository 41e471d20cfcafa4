#include "restore/ranks/connections.hpp"

#include <algorithm>
#include <array>

#include "support/scope_exit.hpp"

namespace medusa {
namespace {

bool is_point_to_point(const collective_call& call) {
  return call.operation == collective::send || call.operation == collective::receive;
}

auto channel_of(const collective_call& call) {
  return is_point_to_point(call) ? std::tuple(call.communicator, call.operation, call.peer)
                                 : std::tuple(call.communicator, collective::all_reduce, 0U);
}

// Adds to a digest those fields of a call that are the same on every rank that takes part in it.
digest with_call(const digest& so_far, const collective_call& call) {
  std::array<std::uint64_t, 5> fields{call.count, call.data_type};
  if (!is_point_to_point(call))
    fields = {call.count, call.data_type, static_cast<std::uint64_t>(call.operation) + 1, call.reduction,
              call.peer};
  return chain(so_far, {reinterpret_cast<const char*>(fields.data()), sizeof fields});
}

// Returns a size that is enough for both the call's send buffer and its receive buffer.
std::uint64_t buffer_size(const collective_call& call, const restored_stage& stage) {
  constexpr std::array<std::uint64_t, 12> element_sizes{1, 1, 4, 4, 8, 8,
                                                        2, 4, 8, 2, 1, 1};  // by ncclDataType_t
  const std::uint64_t element = call.data_type < element_sizes.size() ? element_sizes[call.data_type] : 8;
  const bool is_per_rank = call.operation >= collective::all_gather && call.operation <= collective::scatter;
  return round_up(std::max<std::uint64_t>(call.count, 1) * element *
                      (is_per_rank ? stage.record.communicators[call.communicator].size : 1),
                  512);
}

void run_once(const collective_node& node, const restored_stage& stage, device_table& devices) {
  const context_scope scope(devices.context(node.device));
  std::uint64_t total = 0;
  for (const collective_call& call : node.calls) total += 2 * buffer_size(call, stage);
  CUdeviceptr buffers = 0;
  MEDUSA_CUDA(cuMemAlloc, &buffers, total);
  const scope_exit release([&] { MEDUSA_CLEAN(cuMemFree, buffers); });

  CUstream stream = devices.stream(node.device);
  MEDUSA_CUDA(cuMemsetD8Async, buffers, 0, total, stream);
  std::vector<live_collective> calls = live_calls(node, stage);
  std::uint64_t next = buffers;
  for (live_collective& live : calls) {
    live.send = std::exchange(next, next + buffer_size(live.call, stage));
    live.receive = std::exchange(next, next + buffer_size(live.call, stage));
  }
  issue_collectives(calls, stream);
  MEDUSA_CUDA(cuStreamSynchronize, stream);
}

}  // namespace

std::vector<live_collective> live_calls(const collective_node& node, const restored_stage& stage) {
  std::vector<live_collective> calls;
  calls.reserve(node.calls.size());
  for (const collective_call& call : node.calls) {
    calls.push_back({call, stage.communicators[call.communicator], stage.address(call.send),
                     stage.address(call.receive)});
  }
  return calls;
}

void connection_plan::count(const collective_call& call, const communicator_record& group) {
  const std::uint64_t position = lengths_[channel_of(call)]++ << 32 | group.size;
  const auto mark = [&](std::uint64_t from, std::uint64_t to) {
    return with_call({position, from << 32 | to}, call).low;
  };
  if (call.operation == collective::send) {
    balance_ += mark(group.rank, call.peer);
  } else if (call.operation == collective::receive) {
    balance_ -= mark(call.peer, group.rank);
  } else {
    balance_ += mark(group.rank, 0) - mark((group.rank + 1) % std::max(group.size, 1U), 0);
  }
}

// NCCL chooses one algorithm for all of a group's calls on a channel. So those calls are left out only if the
// same sequence of them has been seen before.
void connection_plan::add(const graph& model, const stage_record& stage) {
  std::vector<collective_node>& planned = by_graph_.emplace_back();
  for (const node& any : model.nodes) {
    const auto* node = std::get_if<collective_node>(&any);
    if (node == nullptr) continue;
    std::map<channel, digest> fresh;
    for (const collective_call& call : node->calls)
      fresh[channel_of(call)] = with_call(fresh[channel_of(call)], call);
    std::erase_if(fresh, [&](const auto& calls) { return !seen_.insert(calls).second; });
    if (fresh.empty()) continue;
    planned.push_back(*node);
    std::erase_if(planned.back().calls,
                  [&](const collective_call& call) { return !fresh.contains(channel_of(call)); });
    for (const collective_call& call : planned.back().calls)
      count(call, stage.communicators[call.communicator]);
  }
}

void connection_plan::run(std::size_t graph_number, const restored_stage& stage,
                          device_table& devices) const {
  for (const collective_node& node : by_graph_.at(graph_number)) run_once(node, stage, devices);
}

}  // namespace medusa
