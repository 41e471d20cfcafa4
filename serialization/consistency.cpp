#include "serialization/consistency.hpp"

#include <algorithm>

#include "serialization/evidence.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

void require(bool holds, const char* otherwise) {
  if (!holds) throw damaged_archive(otherwise);
}

void check_index(std::uint64_t index, std::size_t count, const char* noun) {
  if (index >= count)
    fail<damaged_archive>("it names {} {}, and has {}", noun, index, count_text(count, noun));
}

std::uint64_t sum(std::uint64_t a, std::uint64_t b) {
  require(!__builtin_add_overflow(a, b, &a), "a range passes the last address");
  return a;
}

std::uint64_t product(std::uint64_t a, std::uint64_t b) {
  require(!__builtin_mul_overflow(a, b, &a), "a range passes the last address");
  return a;
}

void check_range(const range& addresses) { sum(addresses.address, addresses.size); }

void check_device(std::uint32_t device, const stage_record& stage) {
  check_index(device, stage.devices.size(), "device");
}

// For fields in which 0 also means "no device". Those may be 0 even if the stage lists no device.
void check_device_or_none(std::uint32_t device, const stage_record& stage) {
  if (device != 0) check_device(device, stage);
}

void check_place(const place& start, std::uint64_t bytes, const stage_record& stage) {
  const std::uint64_t end = sum(start.address, bytes);
  if (start.global == 0) return;
  check_index(start.global - 1, stage.globals.size(), "global");
  const global_record& global = stage.globals[start.global - 1];
  if (end > global.size)
    fail<damaged_archive>("a place lies past the end of global {}", in_quotes(global.name));
}

void check_patches(const std::vector<patch>& patches, std::uint64_t bytes, const stage_record& stage) {
  for (const patch& change : patches) {
    require(range{0, bytes}.holds(range{change.offset, 8}), "a patch lies outside its bytes");
    check_place(change.target, 0, stage);
  }
}

void check_allocation(const allocation_record& allocation, const stage_record& stage) {
  const size_class& group = allocation.key.group;
  if (group.kind == memory_kind::device) check_device(group.device, stage);
  check_device_or_none(group.device, stage);
  check_range({allocation.address, group.size});
  check_range({allocation.peer_address, group.size});
  std::ranges::for_each(allocation.scratch, check_range);
  std::ranges::for_each(allocation.mapped, check_range);
}

void check_memory(const stage_record& stage) {
  for (const named_buffer& buffer : stage.new_names) check_range(buffer.addresses);
  std::ranges::for_each(stage.scratch, check_range);
  for (const allocation_record& allocation : stage.dependencies) check_allocation(allocation, stage);
  for (const allocation_record& allocation : stage.allocations) check_allocation(allocation, stage);
  for (const mapping_record& mapping : stage.mappings) {
    check_range(mapping.addresses);
    check_device(mapping.device, stage);
    require(mapping.allocation_flags.size() <= 8, "a mapping has more than 8 bytes of flags");
    for (const access_record& access : mapping.access) check_device(access.device, stage);
  }
  for (const replayed_copy& copy : stage.copies) {
    check_place(copy.from, copy.size, stage);
    check_place(copy.to, copy.size, stage);
  }
  for (const contents_record& contents : stage.contents) {
    for (const region& part : contents.regions) check_place(part.start, part.size, stage);
    check_patches(contents.patches, size_of_regions(contents), stage);
  }
}

void check_code(const stage_record& stage) {
  for (const module_record& module : stage.modules) {
    if (module.call != load_call::library_data) check_device(module.device, stage);
    check_device_or_none(module.device, stage);
    for (const blob& part : module.parts) check_consistency(part);
  }
  for (const kernel_record& kernel : stage.kernels) {
    check_index(kernel.module, stage.modules.size(), "module");
    check_device(kernel.device, stage);
    for (const parameter& each : kernel.parameters) {
      require(sum(each.offset, each.size) <= limits::argument_bytes,
              "a kernel's parameters pass the limit of 64 KiB");
    }
  }
  for (const global_record& global : stage.globals) {
    check_index(global.module, stage.modules.size(), "module");
    check_device(global.device, stage);
  }
  for (const event_record& event : stage.events) check_device_or_none(event.device, stage);
  for (const communicator_record& communicator : stage.communicators) {
    check_index(communicator.rank, communicator.size, "rank");
  }
}

// ---- Graphs

void check_node(const empty_node&, const stage_record&) {}

void check_node(const kernel_node& kernel, const stage_record& stage) {
  check_index(kernel.kernel, stage.kernels.size(), "kernel");
  check_device(kernel.device, stage);
  if (!kernel.packed) {
    for (const parameter& each : stage.kernels[kernel.kernel].parameters) {
      require(each.offset + each.size <= kernel.arguments.size(), "a node's arguments lack a parameter");
    }
  }
  check_patches(kernel.patches, kernel.arguments.size(), stage);
  for (const node_attribute& attribute : kernel.attributes) {
    require(attribute.value.size() <= 64, "a node's attribute has more than 64 bytes");
  }
}

void check_side(const copy_side& side, const copy_node& copy, const stage_record& stage) {
  constexpr std::uint32_t host = 1;
  constexpr std::uint32_t device = 2;
  constexpr std::uint32_t unified = 4;
  require(side.memory_type == host || side.memory_type == device || side.memory_type == unified,
          "a copy has an unknown memory type");
  std::uint64_t bytes = 0;
  if (copy.width != 0 && copy.height != 0 && copy.depth != 0) {
    const std::uint64_t last_row =
        sum(product(sum(side.z, copy.depth - 1), side.height), sum(side.y, copy.height - 1));
    bytes = sum(product(last_row, side.pitch), sum(side.x, copy.width));
  }
  check_place(side.base, bytes, stage);
}

void check_node(const copy_node& copy, const stage_record& stage) {
  check_device(copy.device, stage);
  check_side(copy.from, copy, stage);
  check_side(copy.to, copy, stage);
}

void check_node(const fill_node& fill, const stage_record& stage) {
  check_device(fill.device, stage);
  require(fill.element_size == 1 || fill.element_size == 2 || fill.element_size == 4,
          "a fill's elements are not of 1, 2 or 4 bytes");
  const std::uint64_t row = product(fill.width, fill.element_size);
  check_place(fill.to, fill.height == 0 ? 0 : sum(product(fill.height - 1, fill.pitch), row), stage);
}

void check_node(const event_node& event, const stage_record& stage) {
  check_index(event.event, stage.events.size(), "event");
}

void check_node(const collective_node& group, const stage_record& stage) {
  check_device(group.device, stage);
  for (const collective_call& call : group.calls) {
    check_index(call.communicator, stage.communicators.size(), "communicator");
    check_place(call.send, 0, stage);
    check_place(call.receive, 0, stage);
  }
}

void check_node(const child_node& parent, const stage_record& stage) {
  for (const graph& child : parent.child) {
    for (const node& each : child.nodes) {
      require(!std::holds_alternative<collective_node>(each), "a child graph has a collective");
    }
    check_consistency(child, stage);
  }
}

// Kahn's algorithm: nodes with no remaining dependency are removed, and only a cycle can be left over.
bool has_cycle(const graph& saved) {
  if (std::ranges::all_of(saved.edges, [](const edge& each) { return each.from < each.to; })) return false;
  std::vector<std::uint32_t> waits_for(saved.nodes.size());
  for (const edge& each : saved.edges) ++waits_for[each.to];
  std::vector<std::uint32_t> removed;
  for (std::uint32_t number = 0; number < waits_for.size(); ++number) {
    if (waits_for[number] == 0) removed.push_back(number);
  }
  for (std::size_t i = 0; i < removed.size(); ++i) {
    for (const edge& each : std::ranges::equal_range(saved.edges, removed[i], {}, &edge::from)) {
      if (--waits_for[each.to] == 0) removed.push_back(each.to);
    }
  }
  return removed.size() != saved.nodes.size();
}

}  // namespace

void check_blob_size(std::uint64_t bytes) {
  if (bytes > limits::blob_bytes) {
    fail<damaged_archive>("an image or value of {} passes the limit of {}", size_text(bytes),
                          size_text(limits::blob_bytes));
  }
}

std::uint64_t size_of_regions(const contents_record& record) {
  std::uint64_t bytes = 0;
  for (const region& part : record.regions) bytes = sum(bytes, part.size);
  if (bytes > limits::chunk_bytes) {
    fail<damaged_archive>("saved contents of {} pass the limit of {} for one chunk", size_text(bytes),
                          size_text(limits::chunk_bytes));
  }
  return bytes;
}

void check_consistency(const blob& stored) {
  check_blob_size(stored.size);
  require(stored.pieces.size() == round_up(stored.size, limits::piece_bytes) / limits::piece_bytes,
          "an image or value has the wrong number of pieces for its size");
}

void check_consistency(const stage_record& stage) {
  if (stage.devices.size() > limits::devices) {
    fail<damaged_archive>("its {} devices pass the limit of {}", stage.devices.size(), limits::devices);
  }
  for (const device_record& device : stage.devices) {
    require(device.ordinal_offset >= INT16_MIN && device.ordinal_offset <= INT16_MAX,
            "a device's ordinal is out of range");
  }
  check_device_or_none(stage.device, stage);
  check_memory(stage);
  check_code(stage);
  for (const graph_entry& entry : stage.graphs) {
    if (entry.nodes > limits::graph_nodes) {
      fail<damaged_archive>("a graph's {} nodes pass the limit of {}", entry.nodes, limits::graph_nodes);
    }
  }
  for (const value_record& value : stage.values) {
    check_consistency(value.bytes);
    check_patches(value.patches, value.bytes.size, stage);
  }
}

void check_consistency(const config_record& config) {
  require(!config.from_arguments || config.previous == chunk_id{},
          "a program's arguments are stored as changes");
}

void check_consistency(const names_record& names) {
  for (const named_buffer& buffer : names.buffers) check_range(buffer.addresses);
}

void check_consistency(const layout_record& layout) {
  for (const placement& each : layout.placements) {
    check_range({each.address, each.key.group.size});
    check_index(each.key.group.device, limits::devices, "device");
  }
}

void check_consistency(const inputs_record& record) {
  for (const input_record& input : record.inputs) {
    check_range(input.addresses);
    require(input.addresses.size >> 47 == 0 && input.digests.size() == block_count(input.addresses.size),
            "an input has the wrong number of digests");
  }
}

void check_consistency(const index_record& index) {
  check_range(index.addresses);
  const rank_record* previous = nullptr;
  for (const rank_record& rank : index.ranks) {
    check_index(rank.rank, rank.world_size, "rank");
    require(previous == nullptr || previous->rank < rank.rank, "its ranks are not sorted");
    previous = &rank;
    for (const stage_entry& stage : rank.stages) {
      require(stage.reached.empty() || stage.reached.size() == stage.graphs,
              "it miscounts the graphs that ran");
      for (const std::uint64_t reach : stage.reached)
        require(reach <= static_cast<std::uint64_t>(graph_reach::replay), "a graph ran in an unknown way");
    }
  }
}

void check_consistency(const graph& saved, const stage_record& stage) {
  for (const node& each : saved.nodes) std::visit([&](const auto& typed) { check_node(typed, stage); }, each);
  const edge* previous = nullptr;
  for (const edge& each : saved.edges) {
    check_index(std::max(each.from, each.to), saved.nodes.size(), "node");
    require(previous == nullptr || *previous < each, "its edges repeat or are not sorted");
    previous = &each;
  }
  require(!has_cycle(saved), "its edges form a cycle");
}

}  // namespace medusa
