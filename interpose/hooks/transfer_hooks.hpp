// Copies and fills, as calls and as graph nodes.
//
// Each handler describes its call as a `transfer`. Medusa then does what the driver would do for cuMemAlloc's
// memory and cannot do for Medusa's: it refuses a transfer that leaves its buffer, and gets a copy from one
// GPU to another without peer access. Last, it reports the transfer to the session.
#pragma once

#include "interpose/hooks/graph_hooks.hpp"
#include "runtime/memory/transfer.hpp"

namespace medusa {

// For a transfer that no peer copy can replace. Returns false if the call has to fail with
// CUDA_ERROR_INVALID_VALUE. Otherwise the program's call can be made.
[[nodiscard]] bool admit(const transfer& work);
// For a transfer that a peer copy can replace. Returns the status if Medusa has refused it or made it itself,
// and nothing if the program's call can be made. `stream` is null for a call that takes none.
[[nodiscard]] std::optional<CUresult> intervene(const call_site& site, const transfer& work, CUstream stream);
// Takes the status of a transfer, and returns it.
CUresult report(const call_site& site, const transfer& work, CUstream stream, CUresult status);

// ---- Calls. `Stream` is empty for those that take no stream.

template <typename... Stream>
CUstream stream_of(const call_site& site, Stream... stream) {
  return sizeof...(stream) == 0 ? nullptr : site.stream(CUstream{stream...});
}

template <typename Call>
CUresult make_transfer(const call_site& site, const transfer& work, CUstream stream, const Call& call) {
  const std::optional<CUresult> status = intervene(site, work, stream);
  return report(site, work, stream, status ? *status : call());
}

template <typename Function, typename To, typename From, typename... Stream>
CUresult on_copy(const original<Function>& real, To to, From from, std::size_t size, Stream... stream) {
  return make_transfer(real, {side_at(to), side_at(from), size}, stream_of(real, stream...),
                       [&] { return real.call(to, from, size, stream...); });
}

// For CUDA_MEMCPY2D and CUDA_MEMCPY3D.
template <typename Function, typename Copy, typename... Stream>
CUresult on_box_copy(const original<Function>& real, const Copy* copy, Stream... stream) {
  if (copy == nullptr) return real.call(copy, stream...);
  return make_transfer(real, transfer_of(*copy), stream_of(real, stream...),
                       [&] { return real.call(copy, stream...); });
}

template <typename Function, typename Value, typename... Stream>
CUresult on_fill(const original<Function>& real, CUdeviceptr to, Value value, std::size_t count,
                 Stream... stream) {
  return make_transfer(real, fill_of(to, sizeof value, count), stream_of(real, stream...),
                       [&] { return real.call(to, value, count, stream...); });
}

template <typename Function, typename Value, typename... Stream>
CUresult on_box_fill(const original<Function>& real, CUdeviceptr to, std::size_t pitch, Value value,
                     std::size_t width, std::size_t height, Stream... stream) {
  return make_transfer(real, fill_of(to, sizeof value, width, height, pitch), stream_of(real, stream...),
                       [&] { return real.call(to, pitch, value, width, height, stream...); });
}

// The program's own peer copies need only the check of their bounds.
CUresult make_peer_copy(const call_site& site, const transfer& work, CUstream stream,
                        const driver_call& call);

template <typename Function, typename... Stream>
CUresult on_peer_copy(const original<Function>& real, CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                      CUcontext from_context, std::size_t size, Stream... stream) {
  return make_peer_copy(real, {side_at(to), side_at(from), size}, stream_of(real, stream...),
                        [&] { return real.call(to, to_context, from, from_context, size, stream...); });
}

template <typename Function, typename... Stream>
CUresult on_peer_copy(const original<Function>& real, const CUDA_MEMCPY3D_PEER* copy, Stream... stream) {
  if (copy == nullptr) return real.call(copy, stream...);
  return make_peer_copy(real, transfer_of(*copy), stream_of(real, stream...),
                        [&] { return real.call(copy, stream...); });
}

// ---- Calls that a restore cannot repeat, so that a stage which makes one always runs

template <typename Function, typename... Arguments>
CUresult make_unrepeatable(const original<Function>& real, const transfer& work, Arguments... arguments) {
  return admit(work) ? on_unrepeatable(real, arguments...) : CUDA_ERROR_INVALID_VALUE;
}

template <typename Function, typename From, typename... Stream>
CUresult on_copy_to_array(const original<Function>& real, CUarray to, std::size_t offset, From from,
                          std::size_t size, Stream... stream) {
  return make_unrepeatable(real, {side_at(to), side_at(from), size}, to, offset, from, size, stream...);
}

template <typename Function, typename To, typename... Stream>
CUresult on_copy_from_array(const original<Function>& real, To to, CUarray from, std::size_t offset,
                            std::size_t size, Stream... stream) {
  return make_unrepeatable(real, {side_at(to), side_at(from), size}, to, from, offset, size, stream...);
}

template <typename Function, typename Value>
CUresult on_write_value(const original<Function>& real, CUstream stream, CUdeviceptr to, Value value,
                        unsigned flags) {
  return make_unrepeatable(real, fill_of(to, sizeof value, 1), stream, to, value, flags);
}

template <typename Function>
CUresult on_copy_with_attributes(const original<Function>& real, CUdeviceptr to, CUdeviceptr from,
                                 std::size_t size, CUmemcpyAttributes* attributes, CUstream stream) {
  return make_unrepeatable(real, {side_at(to), side_at(from), size}, to, from, size, attributes, stream);
}

template <typename Function>
CUresult on_copy_with_attributes(const original<Function>& real, CUDA_MEMCPY3D_BATCH_OP* copy,
                                 unsigned long long flags, CUstream stream) {
  return make_unrepeatable(real, copy != nullptr ? transfer_of(*copy) : transfer{}, copy, flags, stream);
}

// The CUDA 12.8 versions of the batch calls take a pointer for the index of the copy that failed. `rest`
// holds it just before the stream in a batch of plain copies, and first in a batch of boxes.
template <typename Function, typename... Rest>
CUresult on_batch(const original<Function>& real, CUdeviceptr* to, CUdeviceptr* from, std::size_t* sizes,
                  std::size_t count, Rest... rest) {
  for (std::size_t i = 0; to != nullptr && from != nullptr && sizes != nullptr && i < count; ++i) {
    if (admit({side_at(to[i]), side_at(from[i]), sizes[i]})) continue;
    if constexpr (sizeof...(rest) == 5) {
      if (std::size_t* failed = std::get<3>(std::tuple(rest...))) *failed = i;
    }
    return CUDA_ERROR_INVALID_VALUE;
  }
  return on_unrepeatable(real, to, from, sizes, count, rest...);
}

template <typename Function, typename... Rest>
CUresult on_box_batch(const original<Function>& real, std::size_t count, CUDA_MEMCPY3D_BATCH_OP* copies,
                      Rest... rest) {
  for (std::size_t i = 0; copies != nullptr && i < count; ++i) {
    if (admit(transfer_of(copies[i]))) continue;
    if constexpr (sizeof...(rest) == 3) {
      if (std::size_t* failed = std::get<0>(std::tuple(rest...))) *failed = i;
    }
    return CUDA_ERROR_INVALID_VALUE;
  }
  return on_unrepeatable(real, count, copies, rest...);
}

// ---- Graph nodes. `Parameters` is CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS or CUgraphNodeParams.

template <typename Parameters>
bool admit_node(const Parameters* parameters) {
  return parameters == nullptr || admit(transfer_of(*parameters));
}

// Each takes the status of a call that adds a node, and returns it.
CUresult note_added(CUresult status, CUgraph graph, const CUgraphNode* node, CUcontext context);
CUresult note_added(CUresult status, CUgraph graph, const CUgraphNode* node, const CUgraphNodeParams* added);

template <typename Function, typename Parameters>
CUresult on_add_transfer_node(const original<Function>& real, CUgraphNode* node, CUgraph graph,
                              const CUgraphNode* after, std::size_t count, const Parameters* parameters,
                              CUcontext context) {
  if (!admit_node(parameters)) return CUDA_ERROR_INVALID_VALUE;
  return note_added(real.call(node, graph, after, count, parameters, context), graph, node, context);
}

// Both versions of cuGraphAddNode take the parameters last.
template <typename Function, typename... Rest>
CUresult on_add_node(const original<Function>& real, CUgraphNode* node, CUgraph graph, Rest... rest) {
  const CUgraphNodeParams* parameters = std::get<sizeof...(rest) - 1>(std::tuple(rest...));
  if (!admit_node(parameters)) return CUDA_ERROR_INVALID_VALUE;
  return note_added(real.call(node, graph, rest...), graph, node, parameters);
}

template <typename Function, typename Parameters>
CUresult on_edit_transfer_node(const original<Function>& real, CUgraphNode node,
                               const Parameters* parameters) {
  return admit_node(parameters) ? on_edit_graph(real, node, parameters) : CUDA_ERROR_INVALID_VALUE;
}

CUresult on_edit_node(const original<PFN_cuGraphNodeSetParams_v12020>& real, CUgraphNode node,
                      CUgraphNodeParams* parameters);

template <typename Function, typename Parameters, typename... Context>
CUresult on_update_exec_transfer(const original<Function>& real, CUgraphExec exec, CUgraphNode node,
                                 Parameters* parameters, Context... context) {
  if (!admit_node(parameters)) return CUDA_ERROR_INVALID_VALUE;
  return on_update_exec_node(real, exec, node, parameters, context...);
}

}  // namespace medusa
