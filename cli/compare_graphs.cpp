#include <algorithm>
#include <cstring>

#include "cli/compare.hpp"
#include "cli/node_text.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

// ---- One side, as text that is the same for things that are alike

std::string pointer_text(std::uint64_t address, const stage_view& stage) {
  const allocation_record* holder = stage.holder_of(address);
  if (holder == nullptr) return fmt::format("{:#x}", address);
  constexpr std::array kinds{"device buffer", "pinned buffer", "reservation", "peer's buffer"};
  const size_class& group = holder->key.group;
  return fmt::format("byte {} of {} {}(number {} of {} bytes{}{})", address - holder->address,
                     kinds.at(static_cast<std::size_t>(group.kind)),
                     holder->name.empty() ? "" : in_quotes(holder->name) + " ", holder->key.slot, group.size,
                     group.device == 0 ? "" : fmt::format(", on device {}", group.device),
                     group.stage_id == 0 ? "" : fmt::format(", from stage {}", group.stage_id));
}

std::string place_text(const place& where, const stage_view& stage) {
  if (where.global == 0) return pointer_text(where.address, stage);
  const global_record& global = stage.record.globals[where.global - 1];
  return fmt::format("byte {} of global {} (image {}, device {})", where.address, in_quotes(global.name),
                     stage.record.modules[global.module].image.hex(), global.device);
}

std::string hex_text(std::string_view bytes) {
  std::string text;
  for (const char each : bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(each));
  return text;
}

template <typename Element, typename Describe>
std::string list_text(const std::vector<Element>& elements, Describe describe) {
  std::string text;
  for (const Element& each : elements) text += (text.empty() ? "" : ", ") + describe(each);
  return '[' + text + ']';
}

template <typename Element, typename Describe>
void expect_same_list(const char* what, const std::vector<Element>& archived,
                      const std::vector<Element>& live, Describe describe) {
  if (archived != live) differ(what, list_text(archived, describe), list_text(live, describe));
}

std::string edge_text(const edge& each) {
  const std::string data = edge_data_text(each);
  return fmt::format("from node {} to node {}{}", each.from, each.to, data.empty() ? "" : " (" + data + ")");
}

std::string node_text(const node& each, const stage_view& stage) {
  const auto* kernel = std::get_if<kernel_node>(&each);
  return kernel == nullptr ? type_name(each)
                           : "kernel " + in_quotes(stage.record.kernels[kernel->kernel].name);
}

std::uint64_t number_at(const std::string& bytes, std::size_t offset, std::size_t size) {
  std::uint64_t number = 0;
  std::memcpy(&number, bytes.data() + offset, size);
  return number;
}

// Where Linux puts programs, heaps, libraries and stacks, at another place in each start.
bool looks_like_host_pointer(std::uint64_t word) {
  return word >= 0x5500'0000'0000 && word < 0x8000'0000'0000;
}

// ---- Both sides

class graph_comparer {
 public:
  graph_comparer(const stage_view& archived, const stage_view& live, comparison& totals)
      : archived_(archived), live_(live), totals_(totals) {}

  void compare(const graph& archived, const graph& live) {
    for (std::size_t i = 0; i < std::min(archived.nodes.size(), live.nodes.size()); ++i) {
      const node& ours = archived.nodes[i];
      const node& theirs = live.nodes[i];
      if (ours.index() != theirs.index()) {
        differ(fmt::format("node {}", i), node_text(ours, archived_), node_text(theirs, live_));
      }
      within([&] { return fmt::format("node {} ({})", i, node_text(ours, archived_)); },
             [&] {
               std::visit([&]<typename Node>(const Node& typed) { compare(typed, std::get<Node>(theirs)); },
                          ours);
             });
      ++totals_.nodes;
    }
    expect_same("the number of nodes", archived.nodes.size(), live.nodes.size());
    const auto [ours, theirs] = std::ranges::mismatch(archived.edges, live.edges);
    if (ours == archived.edges.end() && theirs == live.edges.end()) return;
    differ(fmt::format("edge {}", ours - archived.edges.begin()),
           ours == archived.edges.end() ? "absent" : edge_text(*ours),
           theirs == live.edges.end() ? "absent" : edge_text(*theirs));
  }

 private:
  [[nodiscard]] bool point_alike(std::uint64_t archived, std::uint64_t live) const {
    const allocation_record* ours = archived_.holder_of(archived);
    const allocation_record* theirs = live_.holder_of(live);
    if (ours == nullptr || theirs == nullptr) return ours == theirs && archived == live;
    return ours->key == theirs->key && ours->name == theirs->name &&
           archived - ours->address == live - theirs->address;
  }

  // Neither points into anything that is live, and both come from places that vary between starts.
  [[nodiscard]] bool are_both_stale(std::uint64_t archived, std::uint64_t live) const {
    if (archived_.holder_of(archived) != nullptr || live_.holder_of(live) != nullptr) return false;
    return (archived_.addresses.holds(archived) && live_.addresses.holds(live)) ||
           (looks_like_host_pointer(archived) && looks_like_host_pointer(live));
  }

  [[nodiscard]] bool differ_in_padding(const kernel_record& kernel, std::size_t number,
                                       std::uint64_t archived, std::uint64_t live) const {
    padding_map* const padding = totals_.padding;
    if (padding == nullptr || (archived_.holder_of(archived) != nullptr && live_.holder_of(live) != nullptr))
      return false;
    padding->met_a_difference = true;
    return std::ranges::all_of(std::array{0, 1}, [&](int half) {
      if (static_cast<std::uint32_t>((archived ^ live) >> 32 * half) == 0) return true;
      if (padding->is_learning) padding->varying.emplace(kernel.name, number, half);
      return padding->varying.contains({kernel.name, number, half});
    });
  }

  void compare(const char* what, const place& archived, const place& live) const {
    expect_same(what, place_text(archived, archived_), place_text(live, live_));
  }

  void compare(const empty_node&, const empty_node&) {}
  void compare(const child_node& archived, const child_node& live) {
    compare(archived.child.front(), live.child.front());
  }

  void compare_kernels(const kernel_record& archived, const kernel_record& live) const {
    if (archived.name != live.name) differ("the kernel", in_quotes(archived.name), in_quotes(live.name));
    const digest& our_image = archived_.record.modules[archived.module].image;
    const digest& their_image = live_.record.modules[live.module].image;
    if (our_image != their_image) differ("the kernel's image", our_image.hex(), their_image.hex());
    expect_same_list("the layout of the parameters", archived.parameters, live.parameters,
                     [](const parameter& each) { return fmt::format("{} at {}", each.size, each.offset); });
    // Older archives hold no cache preferences, and no result depends on one.
    const auto without_preference = [](std::vector<function_attribute> attributes) {
      std::erase_if(attributes, [](const function_attribute& one) {
        return one.attribute == cache_preference_attribute;
      });
      return attributes;
    };
    expect_same_list("the list of function attributes", without_preference(archived.attributes),
                     without_preference(live.attributes), [](const function_attribute& each) {
                       return fmt::format("{}{} = {}", each.of_kernel ? "kernel's " : "", each.attribute,
                                          each.value);
                     });
  }

  void compare(const kernel_node& archived, const kernel_node& live) {
    const kernel_record& kernel = archived_.record.kernels[archived.kernel];
    compare_kernels(kernel, live_.record.kernels[live.kernel]);
    expect_same("the device", archived.device, live.device);
    if (archived.grid != live.grid)
      differ("the grid", dimensions_text(archived.grid), dimensions_text(live.grid));
    if (archived.block != live.block)
      differ("the block", dimensions_text(archived.block), dimensions_text(live.block));
    expect_same("the size of shared memory", archived.shared_bytes, live.shared_bytes);
    expect_same_list(
        "the list of launch attributes", archived.attributes, live.attributes,
        [](const node_attribute& each) { return fmt::format("{} = {}", each.id, hex_text(each.value)); });
    expect_same("the size of the arguments", archived.arguments.size(), live.arguments.size());
    if (!archived.patches.empty() || !live.patches.empty()) {
      expect_same("the list of pointers to globals", patches_text(archived, archived_),
                  patches_text(live, live_));
    }
    if (!compare_arguments(archived.arguments, live.arguments, kernel) && totals_.unclear_nodes++ == 0) {
      totals_.first_unclear_kernel = kernel.name;
    }
  }

  static std::string patches_text(const kernel_node& kernel, const stage_view& stage) {
    return list_text(kernel.patches, [&](const patch& each) {
      return fmt::format("{} at {}", place_text(each.target, stage), each.offset);
    });
  }

  // These three return false if bytes differ that may be padding.
  [[nodiscard]] bool compare_arguments(const std::string& archived, const std::string& live,
                                       const kernel_record& kernel) const {
    const std::vector<parameter>& parameters = kernel.parameters;
    // The driver may not know the layout of packed arguments.
    const std::vector<parameter> whole{
        {0, static_cast<std::uint32_t>(parameters.empty() ? archived.size() : 0)}};
    const std::vector<parameter>& layout = parameters.empty() ? whole : parameters;
    bool clear = true;
    for (std::size_t number = 0; number < layout.size(); ++number) {
      const parameter& each = layout[number];
      const std::size_t end = std::min<std::size_t>(each.offset + each.size, archived.size());
      if (each.offset >= end) continue;
      const bool is_scalar = each.size == 1 || each.size == 2 || each.size == 4 || each.size == 8;
      clear &= is_scalar ? compare_scalar(kernel, number, number_at(archived, each.offset, end - each.offset),
                                          number_at(live, each.offset, end - each.offset))
                         : compare_struct(number, archived, live, each.offset, end);
    }
    return clear;
  }

  [[nodiscard]] bool compare_scalar(const kernel_record& kernel, std::size_t number, std::uint64_t archived,
                                    std::uint64_t live) const {
    if (point_alike(archived, live)) return true;
    if (are_both_stale(archived, live) || differ_in_padding(kernel, number, archived, live)) return false;
    differ(fmt::format("parameter {}", number), pointer_text(archived, archived_), pointer_text(live, live_));
  }

  [[nodiscard]] bool compare_struct(std::size_t number, const std::string& archived, const std::string& live,
                                    std::size_t start, std::size_t end) const {
    bool clear = true;
    for (std::size_t offset = start; offset < end; offset = round_up(offset + 1, 8)) {
      const std::size_t size = std::min<std::size_t>(round_up(offset + 1, 8), end) - offset;
      const std::uint64_t ours = number_at(archived, offset, size);
      const std::uint64_t theirs = number_at(live, offset, size);
      if (point_alike(ours, theirs)) continue;
      // Garbage may look like a pointer on one side. On both sides, or against null, it is one.
      if ((ours == 0 || archived_.holder_of(ours) != nullptr) &&
          (theirs == 0 || live_.holder_of(theirs) != nullptr)) {
        differ(fmt::format("the pointer at byte {} of parameter {}", offset - start, number),
               pointer_text(ours, archived_), pointer_text(theirs, live_));
      }
      clear = false;
    }
    return clear;
  }

  void compare(const char* what, const copy_side& archived, const copy_side& live) const {
    const auto text = [](const copy_side& side) {
      return fmt::format("memory type {} from ({}, {}, {}) with pitch {} and height {}", side.memory_type,
                         side.x, side.y, side.z, side.pitch, side.height);
    };
    compare(what, archived.base, live.base);
    expect_same(what, text(archived), text(live));
  }

  void compare(const copy_node& archived, const copy_node& live) {
    const auto text = [](const copy_node& copy) {
      return fmt::format("{}x{}x{}", copy.width, copy.height, copy.depth);
    };
    expect_same("the device", archived.device, live.device);
    expect_same("the size", text(archived), text(live));
    compare("the source", archived.from, live.from);
    compare("the destination", archived.to, live.to);
  }

  void compare(const fill_node& archived, const fill_node& live) {
    const auto text = [](const fill_node& fill) {
      return fmt::format("{}x{} elements of {} with pitch {}", fill.width, fill.height,
                         size_text(fill.element_size), fill.pitch);
    };
    expect_same("the device", archived.device, live.device);
    expect_same("the size", text(archived), text(live));
    expect_same("the value", archived.value, live.value);
    compare("the destination", archived.to, live.to);
  }

  void compare(const event_node& archived, const event_node& live) {
    const auto text = [](const event_node& each, const stage_view& stage) {
      const event_record& event = stage.record.events[each.event];
      return fmt::format("to {} event {} (flags {})", each.waits ? "wait for" : "record",
                         event.name.empty() ? std::to_string(each.event) : in_quotes(event.name),
                         event.flags);
    };
    expect_same("its job", text(archived, archived_), text(live, live_));
  }

  void compare(const collective_node& archived, const collective_node& live) {
    const auto text = [](const collective_call& call, const stage_view& stage) {
      const communicator_record& group = stage.record.communicators[call.communicator];
      return fmt::format("{} of {} (type {}, reduction {}, peer {}) as rank {} of {} on communicator {}",
                         operation_name(call.operation), count_text(call.count, "element"), call.data_type,
                         call.reduction, call.peer, group.rank, group.size, group.number);
    };
    expect_same("the device", archived.device, live.device);
    expect_same("the number of calls", archived.calls.size(), live.calls.size());
    for (std::size_t i = 0; i < archived.calls.size(); ++i) {
      expect_same("the call", text(archived.calls[i], archived_), text(live.calls[i], live_));
      compare("the send buffer", archived.calls[i].send, live.calls[i].send);
      compare("the receive buffer", archived.calls[i].receive, live.calls[i].receive);
    }
  }

  const stage_view& archived_;
  const stage_view& live_;
  comparison& totals_;
};

}  // namespace

stage_view::stage_view(const stage_record& stage, range fixed_addresses)
    : record(stage), addresses(fixed_addresses) {
  for (const allocation_record& each : stage.dependencies) allocations_[each.address] = &each;
  for (const allocation_record& each : stage.allocations) allocations_[each.address] = &each;
}

const allocation_record* stage_view::holder_of(std::uint64_t address) const {
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  const allocation_record* holder = std::prev(after)->second;
  return address - holder->address <= holder->key.group.size ? holder : nullptr;
}

void differ(std::string_view what, std::string_view archived, std::string_view live) {
  fail<difference>("{} is {} in the archive, and {} now", what, archived, live);
}

void compare_graphs(const graph& archived, const stage_view& archived_stage, const graph& live,
                    const stage_view& live_stage, comparison& totals) {
  graph_comparer(archived_stage, live_stage, totals).compare(archived, live);
  ++totals.graphs;
}

}  // namespace medusa::cli
