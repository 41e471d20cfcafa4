#include "restore/ranks/collective_graph.hpp"

#include <algorithm>

#include "restore/ranks/connections.hpp"
#include "restore/reporting/miss.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// The frontier of a stream capture is the set of nodes on which the next captured node will depend.
std::vector<CUgraphNode> capture_frontier(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* data = nullptr;
  std::size_t count = 0;
  MEDUSA_CUDA(cuStreamGetCaptureInfo, stream, &status, nullptr, nullptr, &nodes, &data, &count);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) fail("the capture of an NCCL call was invalidated");
  return {nodes, nodes + count};
}

void move_frontier(CUstream stream, std::vector<CUgraphNode> nodes) {
  std::ranges::sort(nodes);
  nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
  MEDUSA_CUDA(cuStreamUpdateCaptureDependencies, stream, nodes.data(), nullptr, nodes.size(),
              CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

// Issues each NCCL call so that it depends on its predecessors.
void issue_in_place(collective_graph& made, const restored_stage& stage, CUstream stream) {
  partial_graph& partial = *made.partial;
  std::vector<CUgraphNode> all_ends;
  for (std::uint32_t number = 0; number < partial.model().nodes.size(); ++number) {
    const auto* node = std::get_if<collective_node>(&partial.model().nodes[number]);
    if (node == nullptr) continue;
    const std::vector<live_collective> calls = live_calls(*node, stage);
    for (const live_collective& call : calls) made.communicators.insert(call.communicator);
    move_frontier(stream, partial.inputs_of_call(number));
    issue_collectives(calls, stream);
    std::vector<CUgraphNode> ends = capture_frontier(stream);
    all_ends.insert(all_ends.end(), ends.begin(), ends.end());
    partial.set_ends_of_call(number, std::move(ends));
  }
  move_frontier(stream, all_ends);  // a stream capture cannot end with unjoined work
}

// Throws if `all` has a registration that `others` lacks.
void require_subset(const std::vector<registration_record>& all,
                    const std::vector<registration_record>& others, std::uint32_t communicator,
                    const char* difference) {
  for (const registration_record& one : all) {
    if (std::ranges::binary_search(others, one)) continue;
    missed(reason::communicator_changed, "its NCCL calls use the {} of {} at {:#x}, which {} communicator {}",
           one.is_window ? "window" : "buffer", count_text(one.size, "byte"), one.address, difference,
           communicator);
  }
}

}  // namespace

void check_registrations(const std::vector<graph>& models, const restored_stage& stage) {
  const std::vector<communicator_record>& recorded = stage.record.communicators;
  std::vector<std::vector<registration_record>> live(recorded.size());
  for (const graph& model : models) {
    for (const node& any : model.nodes) {
      const auto* node = std::get_if<collective_node>(&any);
      if (node == nullptr) continue;
      for (const live_collective& one : live_calls(*node, stage))
        stage.process->communicators.collect_registrations(one, live[one.call.communicator]);
    }
  }
  for (std::size_t i = 0; i < recorded.size(); ++i) {
    if (!recorded[i].lists_registrations) continue;
    require_subset(recorded[i].registrations, live[i], recorded[i].number,
                   "only the capture had registered with");
    require_subset(live[i], recorded[i].registrations, recorded[i].number,
                   "the capture had not registered with");
  }
}

collective_graph issue_calls(graph model, const restored_stage& stage, process_state& process) {
  collective_graph made{std::make_unique<partial_graph>(std::move(model), stage)};
  // NCCL keeps state for each stream capture, so all the calls of a graph must be in the same one. The stream
  // is not the device's shared one, on which the background thread may be uploading another graph.
  CUstream stream = nullptr;
  MEDUSA_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  const scope_exit destroy([&] { MEDUSA_CLEAN(cuStreamDestroy, stream); });
  check_status("cuStreamBeginCaptureToGraph", process.captures.open(stream, [&] {
    return MEDUSA_TRY(cuStreamBeginCaptureToGraph, stream, made.partial->handle(), nullptr, nullptr, 0,
                      CU_STREAM_CAPTURE_MODE_RELAXED);
  }));
  CUgraph captured = nullptr;
  const scope_exit closed([&] { process.captures.close(stream); });
  scope_exit abandon([&] { MEDUSA_TRY(cuStreamEndCapture, stream, &captured); });
  issue_in_place(made, stage, stream);
  MEDUSA_CUDA(cuStreamEndCapture, stream, &captured);
  abandon.dismiss();
  return made;
}

}  // namespace medusa
