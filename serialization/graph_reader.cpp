#include <algorithm>
#include <limits>
#include <list>
#include <span>

#include "serialization/consistency.hpp"
#include "serialization/graph_columns.hpp"
#include "serialization/graph_store.hpp"
#include "serialization/schema.hpp"
#include "serialization/wire.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

void require_fit(bool fits) {
  if (!fits) throw damaged_archive("its columns do not fit its nodes");
}

template <typename Number>
void narrow(std::uint64_t value, Number& result) {
  if (value > std::numeric_limits<Number>::max()) throw damaged_archive("a node's number is out of range");
  result = static_cast<Number>(value);
}

// Hands out a list's elements from the front.
template <typename Element>
class cursor {
 public:
  cursor(std::span<const Element> all) : left_(all) {}

  [[nodiscard]] std::size_t left() const { return left_.size(); }
  Element take() { return take(1).front(); }
  std::span<const Element> take(std::uint64_t count) {
    require_fit(count <= left_.size());
    const std::span<const Element> taken = left_.first(count);
    left_ = left_.subspan(count);
    return taken;
  }
  void take_into(auto& list, std::uint64_t count) {
    if (count == 0) return list.clear();
    const std::span<const Element> taken = take(count);
    if constexpr (std::is_same_v<Element, char>) {
      list.assign(taken.data(), taken.size());
    } else {
      list.assign(taken.begin(), taken.end());
    }
  }

 private:
  std::span<const Element> left_;
};

class row_cursor {
 public:
  explicit row_cursor(const table& columns)
      : columns_(columns), rows_(columns.empty() ? 0 : columns.front().values.size()) {
    for (const column& each : columns) require_fit(rows_ != 0 && each.values.size() == rows_);
  }

  [[nodiscard]] std::size_t left() const { return rows_ - row_; }
  void take_into(auto& typed) {
    body_numbers(typed, [&](auto&... values) {
      require_fit(columns_.size() == sizeof...(values) && row_ < rows_);
      auto next = columns_.begin();
      (narrow(next++->values[row_], values), ...);
    });
    ++row_;
  }

 private:
  const table& columns_;
  std::size_t rows_;
  std::size_t row_ = 0;
};

class joiner {
 public:
  joiner(const shape_record& shape, const body_record& body) : shape_(shape), body_(body) {}

  // Every field of every node is overwritten.
  void join(graph& result) {
    check_graph_size(shape_.types.size(), shape_.edge_steps.size());
    require_fit(!body_.is_difference);
    take_graph(result);
    require_fit(all_used(node_counts_, edge_counts_, types_, traits_, attributes_, edge_steps_, edge_spans_,
                         edge_data_, kernels_, copies_, fills_, events_, argument_sizes_, arguments_,
                         patch_counts_, patches_, call_counts_, calls_));
  }

 private:
  static bool all_used(const auto&... cursors) { return (cursors.left() + ...) == 0; }

  void take_graph(graph& result) {
    const std::uint64_t count = node_counts_.take();
    require_fit(count <= unclaimed_nodes_);
    unclaimed_nodes_ -= count;
    result.nodes.resize(count);
    for (node& each : result.nodes) take_node(types_.take(), each);
    take_edges(result.edges);
  }

  template <std::size_t Type = 0>
  void take_node(std::uint64_t type, node& result) {
    if constexpr (Type == std::variant_size_v<node>) {
      fail<damaged_archive>("node type {} is unknown", type);
    } else if (type != Type) {
      take_node<Type + 1>(type, result);
    } else {
      auto& typed = result.index() == Type ? std::get<Type>(result) : result.emplace<Type>();
      shape_numbers(typed, [&](auto&... values) { (narrow(traits_.take(), values), ...); });
      take(typed);
    }
  }

  void take_edges(std::vector<edge>& edges) {
    const std::span<const std::uint64_t> steps = edge_steps_.take(edge_counts_.take());
    edges.clear();
    edges.reserve(steps.size());
    std::uint32_t from = 0;
    for (const std::uint64_t step : steps) {
      const std::uint64_t span = edge_spans_.take();
      const std::uint64_t data = edge_data_.take();
      if (step > UINT32_MAX - from || span > UINT32_MAX || data >> 24 != 0) {
        throw damaged_archive("an edge's number is out of range");
      }
      from += static_cast<std::uint32_t>(step);
      const auto byte = [&](int number) { return static_cast<std::uint32_t>(data >> 8 * number & 0xFF); };
      edges.push_back({from, static_cast<std::uint32_t>(from + span), byte(0), byte(1), byte(2)});
    }
  }

  void take(empty_node&) {}
  void take(copy_node& copy) { copies_.take_into(copy); }
  void take(fill_node& fill) { fills_.take_into(fill); }
  void take(event_node& event) { events_.take_into(event); }
  void take(collective_node& group) { calls_.take_into(group.calls, call_counts_.take()); }

  void take(kernel_node& kernel) {
    attributes_.take_into(kernel.attributes, traits_.take());
    kernels_.take_into(kernel);
    const std::uint64_t size = argument_sizes_.take();
    check_argument_size(size);
    arguments_.take_into(kernel.arguments, size);
    patches_.take_into(kernel.patches, patch_counts_.take());
  }

  void take(child_node& parent) {
    check_nesting(++depth_);
    parent.child.resize(1);
    take_graph(parent.child.front());
    --depth_;
  }

  const shape_record& shape_;
  const body_record& body_;
  std::uint32_t depth_ = 0;
  std::uint64_t unclaimed_nodes_ = shape_.types.size();
  cursor<std::uint64_t> node_counts_{shape_.node_counts};
  cursor<std::uint64_t> edge_counts_{shape_.edge_counts};
  cursor<std::uint64_t> types_{shape_.types};
  cursor<std::uint64_t> traits_{shape_.traits};
  cursor<node_attribute> attributes_{shape_.attributes};
  cursor<std::uint64_t> edge_steps_{shape_.edge_steps};
  cursor<std::uint64_t> edge_spans_{shape_.edge_spans};
  cursor<std::uint64_t> edge_data_{shape_.edge_data};
  row_cursor kernels_{body_.kernels};
  row_cursor copies_{body_.copies};
  row_cursor fills_{body_.fills};
  row_cursor events_{body_.events};
  cursor<std::uint64_t> argument_sizes_{body_.argument_sizes};
  cursor<char> arguments_{body_.arguments};
  cursor<std::uint64_t> patch_counts_{body_.patch_counts};
  cursor<patch> patches_{body_.patches};
  cursor<std::uint64_t> call_counts_{body_.call_counts};
  cursor<collective_call> calls_{body_.calls};
};

// A cache of the records that were used last. A returned record is valid until the next call.
template <typename Record>
class recent_records {
 public:
  const Record& get(const chunk_source& source, const chunk_id& id, std::string_view what) {
    const auto found = std::ranges::find(kept_, id, &kept::id);
    if (found != kept_.end()) {
      kept_.splice(kept_.begin(), kept_, found);
      return found->record;
    }
    std::uint64_t bytes = 0;
    std::size_t count = 0;
    kept_.remove_if(
        [&](const kept& each) { return (bytes += each.bytes) > most_bytes || ++count >= most_records; });
    wire::budget memory;
    Record record = wire::decode<Record>(source.get(id), what, memory);
    return kept_.emplace_front(kept{id, memory.spent(), std::move(record)}).record;
  }

 private:
  static constexpr std::uint64_t most_bytes = 16 << 20;
  static constexpr std::size_t most_records = 64;

  struct kept {
    chunk_id id;
    std::uint64_t bytes;
    Record record;
  };
  std::list<kept> kept_;  // newest first
};

}  // namespace

struct graph_reader::state {
  const chunk_source& source;
  recent_records<shape_record> shapes;
  recent_records<body_record> bases;
  // The two members below are kept between graphs. If freed, their pages would go back to the system, and
  // fault in again.
  std::string last_bytes;
  body_record last_body;
};

graph_reader::graph_reader(const chunk_source& source) : state_(new state{source}) {}
graph_reader::~graph_reader() = default;
graph_reader::graph_reader(graph_reader&&) noexcept = default;
graph_reader& graph_reader::operator=(graph_reader&&) noexcept = default;

void graph_reader::keep_shared_parts(const graph_entry& entry) {
  state_->shapes.get(state_->source, entry.shape, "a graph's shape");
  state_->bases.get(state_->source, entry.base, "a graph's base");
}

graph graph_reader::get(const graph_entry& entry, const stage_record& stage) {
  graph result;
  get_into(result, entry, stage);
  return result;
}

void graph_reader::get_into(graph& result, const graph_entry& entry, const stage_record& stage) {
  const shape_record& shape = state_->shapes.get(state_->source, entry.shape, "a graph's shape");
  const body_record& base = state_->bases.get(state_->source, entry.base, "a graph's base");
  const bool is_base = entry.body == entry.base;
  body_record& body = state_->last_body;
  if (!is_base) {
    state_->last_bytes = state_->source.get(entry.body);
    body = wire::decode<body_record>(state_->last_bytes, "a graph's body");
  }
  try {
    if (!is_base) add_base(body, base);
    const body_record& whole = is_base ? base : body;
    joiner(shape, whole).join(result);
    if (entry.nodes != shape.types.size() || entry.has_collectives == whole.call_counts.empty()) {
      throw damaged_archive("it is not the graph that its stage lists");
    }
    check_consistency(result, stage);
  } catch (...) {
    wire::rethrow_about("graph " + in_quotes(entry.key));
  }
}

}  // namespace medusa
