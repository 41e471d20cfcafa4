// The field tables of the records, as schema.proto describes them: see wire.hpp.
// A field's number is its position, so a new field goes at the end of its table.
#pragma once

#include "serialization/graph_columns.hpp"
#include "serialization/journal.hpp"
#include "serialization/records.hpp"

namespace medusa {

constexpr memory_kind wire_last(memory_kind) { return memory_kind::imported; }
constexpr load_call wire_last(load_call) { return load_call::library_data; }
constexpr collective wire_last(collective) { return collective::receive; }
constexpr check_level wire_last(check_level) { return check_level::compared; }
constexpr area_kind wire_last(area_kind) { return area_kind::global; }
constexpr answer_type wire_last(answer_type) { return answer_type::float64; }
constexpr request wire_last(request) { return request::finish; }

// wire_names is for the test that holds these tables against schema.proto.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define MEDUSA_FIELDS(record, ...)                                                   \
  void wire_fields([[maybe_unused]] record& r, auto&& visit) { visit(__VA_ARGS__); } \
  constexpr const char* wire_names(const record&) { return #__VA_ARGS__; }

MEDUSA_FIELDS(range, r.address, r.size)
MEDUSA_FIELDS(place, r.global, r.address)
MEDUSA_FIELDS(patch, r.offset, r.target)
MEDUSA_FIELDS(node_attribute, r.id, r.value)
MEDUSA_FIELDS(collective_call, r.operation, r.communicator, r.send, r.receive, r.count, r.data_type,
              r.reduction, r.peer)

MEDUSA_FIELDS(blob, r.size, r.pieces)
MEDUSA_FIELDS(size_class, r.stage_id, r.kind, r.device, r.size)
MEDUSA_FIELDS(allocation_key, r.group, r.slot)
MEDUSA_FIELDS(placement, r.key, r.address)
MEDUSA_FIELDS(allocation_record, r.key, r.address, r.order, r.siblings, r.flags, r.exported, r.peer_rank,
              r.peer_address, r.scratch, r.mapped, r.name)
MEDUSA_FIELDS(access_record, r.device, r.flags)
MEDUSA_FIELDS(mapping_record, r.addresses, r.device, r.handle_types, r.allocation_flags, r.access)
MEDUSA_FIELDS(region, r.start, r.size)
MEDUSA_FIELDS(contents_record, r.regions, r.bytes, r.patches, r.earlier)
MEDUSA_FIELDS(replayed_copy, r.from, r.to, r.size)
MEDUSA_FIELDS(file_record, r.id, r.path, r.path_from_program)
MEDUSA_FIELDS(jit_option, r.option, r.value)
MEDUSA_FIELDS(module_record, r.image, r.image_size, r.call, r.options, r.device, r.copy, r.origin, r.parts,
              r.wrapper_version)
MEDUSA_FIELDS(function_attribute, r.attribute, r.value, r.of_kernel)
MEDUSA_FIELDS(parameter, r.offset, r.size)
MEDUSA_FIELDS(kernel_record, r.module, r.name, r.device, r.is_library_kernel, r.parameters, r.attributes)
MEDUSA_FIELDS(global_record, r.module, r.name, r.device, r.size)
MEDUSA_FIELDS(event_record, r.name, r.flags, r.device)
MEDUSA_FIELDS(registration_record, r.address, r.size, r.is_window, r.flags)
MEDUSA_FIELDS(communicator_record, r.number, r.rank, r.size, r.registrations, r.lists_registrations)
MEDUSA_FIELDS(config_entry, r.key, r.value)
MEDUSA_FIELDS(config_record, r.from_arguments, r.entries, r.previous)
MEDUSA_FIELDS(named_buffer, r.name, r.addresses)
MEDUSA_FIELDS(names_record, r.buffers, r.previous)
MEDUSA_FIELDS(graph_entry, r.key, r.instantiate_flags, r.nodes, r.has_collectives, r.shape, r.base, r.body)
MEDUSA_FIELDS(value_record, r.key, r.bytes, r.patches)
MEDUSA_FIELDS(device_record, r.gpu, r.ordinal_offset)
MEDUSA_FIELDS(stage_record, r.device, r.devices, r.config, r.names, r.new_names, r.files, r.dependencies,
              r.allocations, r.mappings, r.copies, r.contents, r.modules, r.kernels, r.globals, r.events,
              r.communicators, r.graphs, r.values, r.scratch)
MEDUSA_FIELDS(memory_use, r.asked_for_free, r.free_at_begin, r.held_at_begin, r.temporary, r.held_later)
MEDUSA_FIELDS(input_record, r.addresses, r.module, r.global, r.device, r.digests)
MEDUSA_FIELDS(inputs_record, r.inputs)
MEDUSA_FIELDS(stage_entry, r.name, r.always_runs, r.discarded, r.values, r.record, r.graphs, r.nodes,
              r.microseconds, r.memory, r.inputs, r.reached, r.would_differ)
MEDUSA_FIELDS(machine_record, r.gpu, r.driver)
MEDUSA_FIELDS(layout_record, r.placements)
MEDUSA_FIELDS(rank_record, r.rank, r.world_size, r.capture_id, r.layout, r.stages)
MEDUSA_FIELDS(noisy_value, r.name)
MEDUSA_FIELDS(evidence_record, r.level, r.starts, r.memory_bytes, r.buffers, r.globals, r.kernels,
              r.graphs_read, r.answers, r.probe_bytes, r.tolerance_millionths, r.repaired_bytes,
              r.harmless_bytes, r.noisy_bytes, r.noisy_answers, r.noisy_values)
MEDUSA_FIELDS(index_record, r.medusa_version, r.created, r.machine, r.addresses, r.ranks, r.evidence)

MEDUSA_FIELDS(column, r.values)
MEDUSA_FIELDS(shape_record, r.node_counts, r.edge_counts, r.types, r.traits, r.attributes, r.edge_steps,
              r.edge_spans, r.edge_data)
MEDUSA_FIELDS(body_record, r.is_difference, r.kernels, r.copies, r.fills, r.events, r.argument_sizes,
              r.arguments, r.patch_counts, r.patches, r.call_counts, r.calls)

// Journals and plans are private to one capture, so schema.proto leaves out the records below.
MEDUSA_FIELDS(memory_span, r.holder, r.offset, r.size)
MEDUSA_FIELDS(area_seen, r.span, r.kind, r.description, r.holder_address, r.stage_id, r.must_exist,
              r.may_swap, r.digests, r.portable_digests)
MEDUSA_FIELDS(kernel_seen, r.module, r.kernel)
MEDUSA_FIELDS(state_seen, r.after_stages, r.is_final, r.areas, r.kernels, r.modules)
MEDUSA_FIELDS(graph_seen, r.graph, r.exact, r.portable)
MEDUSA_FIELDS(answer_given, r.key, r.type, r.is_eager, r.bytes, r.graphs)
MEDUSA_FIELDS(graphs_launched, r.by_probe, r.graphs)
MEDUSA_FIELDS(replays_began)
MEDUSA_FIELDS(graph_replayed, r.graph, r.inputs, r.outputs, r.exact_inputs, r.exact_outputs)
MEDUSA_FIELDS(stage_changes, r.stage, r.repaired, r.lost, r.saved, r.repaired_bytes)
MEDUSA_FIELDS(input_seen, r.span, r.description, r.input, r.is_required)
MEDUSA_FIELDS(cache_noted, r.variable, r.was_filled, r.stage)
MEDUSA_FIELDS(stage_objection, r.stage, r.reason)
MEDUSA_FIELDS(request_served, r.which)
MEDUSA_FIELDS(evidence_failed, r.message)
MEDUSA_FIELDS(rank_plan, r.rank, r.state_after_stages, r.expected, r.replays, r.watched, r.earlier_modules)
MEDUSA_FIELDS(archive_path, r.path)
MEDUSA_FIELDS(evidence_plan, r.compares, r.guesses_last_stage, r.takes_requests, r.skips_replays,
              r.watches_stages, r.objections, r.ranks, r.verified_archives)
MEDUSA_FIELDS(process_began, r.rank, r.world_size, r.capture_id, r.machine, r.addresses)
MEDUSA_FIELDS(stage_recorded, r.stage, r.placements, r.inputs)
MEDUSA_FIELDS(memory_held, r.bytes)
MEDUSA_FIELDS(stage_checked, r.name, r.outcome, r.reason, r.message, r.microseconds, r.changed_inputs,
              r.noisy_values)
MEDUSA_FIELDS(warning_given, r.message)
MEDUSA_FIELDS(recording_failed, r.message)
MEDUSA_FIELDS(became_ready)
MEDUSA_FIELDS(graphs_withdrawn)
// NOLINTEND(bugprone-macro-parentheses)

#undef MEDUSA_FIELDS

}  // namespace medusa
