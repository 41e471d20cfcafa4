#include "serialization/graph_store.hpp"

#include <algorithm>
#include <random>
#include <set>

#include "serialization/archive.hpp"
#include "serialization/schema.hpp"
#include "serialization/wire.hpp"
#include "tests/serialization/refusal.hpp"
#include "tests/serialization/samples.hpp"
#include "tests/support/files.hpp"

namespace medusa::testing {
namespace {

// Graphs for sample_stage. One seed decides the shape, and the other the body.
class random_graphs {
 public:
  random_graphs(unsigned shape_seed, unsigned body_seed) : shape_(shape_seed), body_(body_seed) {}

  graph make(int depth = 0) {
    graph result;
    for (std::uint32_t left = of_shape(depth == 0 ? 30 : 5); left > 0; --left)
      result.nodes.push_back(make_node(depth));
    std::vector<std::uint32_t> order;
    order.reserve(result.nodes.size());
    for (std::uint32_t i = 0; i < result.nodes.size(); ++i) order.insert(order.begin() + of_shape(i + 1), i);
    std::set<edge> edges;
    for (std::uint32_t i = 1; i < order.size(); ++i) {
      for (std::uint32_t left = of_shape(3); left > 0; --left) {
        edges.insert({order[of_shape(i)], order[i], of_shape(3), of_shape(256), of_shape(2)});
      }
    }
    result.edges.assign(edges.begin(), edges.end());
    return result;
  }

 private:
  std::uint32_t of_shape(std::uint32_t count) { return static_cast<std::uint32_t>(shape_() % count); }
  std::uint32_t of_body(std::uint32_t count) { return static_cast<std::uint32_t>(body_() % count); }
  place address() { return {0, body_() >> 2}; }
  copy_side side() {
    return {address(), 1U << of_shape(3), of_body(9), of_body(9), of_body(9), of_body(99), of_body(99)};
  }

  kernel_node make_kernel() {
    kernel_node kernel{
        of_body(2),     of_shape(2),    {of_body(UINT32_MAX), of_body(9), 1}, {of_body(1024), 1, of_body(9)},
        of_body(99999), of_body(2) == 0};
    kernel.arguments.resize((kernel.packed ? 0 : 40) + of_body(4) * of_body(60));
    for (char& each : kernel.arguments) each = static_cast<char>(body_());
    if (kernel.arguments.size() >= 16 && of_body(3) == 0) kernel.patches = {{of_body(9), {1, of_body(65)}}};
    for (std::uint32_t left = of_shape(3); left > 0; --left) {
      kernel.attributes.push_back({of_shape(20), std::string(of_shape(65), static_cast<char>(shape_()))});
    }
    return kernel;
  }

  node make_node(int depth) {
    switch (of_shape(10)) {
      case 0: return empty_node{};
      case 1: return copy_node{of_shape(2), side(), side(), of_body(9999), of_body(9), of_body(9)};
      case 2:
        return fill_node{of_shape(2), address(), of_body(99), of_body(UINT32_MAX), 1U << of_body(3),
                         of_body(99), 1};
      case 3: return event_node{of_shape(2) == 0, of_body(2)};
      case 4: return child_node{{make(depth + 1)}};
      case 5:
        if (depth > 0) return empty_node{};
        return collective_node{of_shape(2),
                               std::vector<collective_call>(
                                   of_body(3), {static_cast<collective>(of_body(10)), 0, address(), address(),
                                                body_(), of_body(9), of_body(5), of_body(4)})};
      default: return make_kernel();
    }
  }

  std::mt19937_64 shape_;
  std::mt19937_64 body_;
};

class graph_store : public ::testing::Test {
 protected:
  graph round_trip(const graph& saved) { return reader.get(writer.put(saved), stage); }

  memory_store store;
  stage_record stage = sample_stage(store);
  graph_writer writer{store};
  graph_reader reader{store};
};

// There are more shapes than the reader keeps.
TEST_F(graph_store, random_graphs_come_back_equal_in_any_order) {
  std::vector<std::pair<graph_entry, graph>> all;
  for (unsigned shape = 0; shape < 100; ++shape) {
    for (unsigned member = 0; member < 4; ++member) {
      const graph made = random_graphs(shape, shape * 4 + member).make();
      all.emplace_back(writer.put(made), made);
      EXPECT_EQ(all.back().first.shape, all[shape * 4].first.shape) << shape;
      EXPECT_EQ(all.back().first.base, all[shape * 4].first.base) << shape;
    }
  }
  std::ranges::shuffle(all, std::mt19937(1));  // NOLINT(bugprone-random-generator-seed)
  for (const auto& [entry, made] : all) ASSERT_TRUE(reader.get(entry, stage) == made);
  graph reused;
  for (const auto& [entry, made] : all) {
    reader.get_into(reused, entry, stage);
    ASSERT_TRUE(reused == made);
  }
}

// XOR with zeros changes nothing, so only its flag tells this difference from the base.
TEST_F(graph_store, a_difference_that_equals_its_base_is_not_taken_for_it) {
  for (const std::uint32_t event : {1, 0, 1}) {
    const graph made{{event_node{true, event}}, {}};
    EXPECT_TRUE(round_trip(made) == made) << event;
  }
}

TEST_F(graph_store, what_cannot_be_rewritten_gives_another_shape) {
  using change = void (*)(graph&);
  const change changes[] = {[](graph&) {},
                            [](graph& g) { g.edges.pop_back(); },
                            [](graph& g) { g.edges[0].type = 0; },
                            [](graph& g) { g.nodes[3] = empty_node{}; },
                            [](graph& g) { std::get<kernel_node>(g.nodes[0]).device = 1; },
                            [](graph& g) { std::get<kernel_node>(g.nodes[0]).attributes[1].value = "\6"; },
                            [](graph& g) { std::get<copy_node>(g.nodes[2]).from.memory_type = 2; },
                            [](graph& g) { std::get<event_node>(g.nodes[4]).waits = true; },
                            [](graph& g) { std::get<child_node>(g.nodes[7]).child[0].edges.clear(); }};
  std::set<chunk_id> shapes;
  for (const change apply : changes) {
    graph changed = sample_graph(1);
    apply(changed);
    shapes.insert(writer.put(changed).shape);
  }
  EXPECT_EQ(shapes.size(), std::size(changes));
}

TEST_F(graph_store, an_inconsistent_graph_is_refused) {
  using change = void (*)(graph&);
  const std::pair<const char*, change> cases[] = {
      {"names kernel 2", [](graph& g) { std::get<kernel_node>(g.nodes[0]).kernel = 2; }},
      {"names device 2", [](graph& g) { std::get<kernel_node>(g.nodes[0]).device = 2; }},
      {"lack a parameter", [](graph& g) { std::get<kernel_node>(g.nodes[1]).packed = false; }},
      {"a patch lies outside", [](graph& g) { std::get<kernel_node>(g.nodes[0]).patches[0].offset = 33; }},
      {"more than 64 bytes",
       [](graph& g) { std::get<kernel_node>(g.nodes[0]).attributes[0].value.resize(65); }},
      {"unknown memory type", [](graph& g) { std::get<copy_node>(g.nodes[2]).to.memory_type = 3; }},
      {"past the end of global", [](graph& g) { std::get<copy_node>(g.nodes[2]).to.base = {1, 0}; }},
      {"passes the last address", [](graph& g) { std::get<copy_node>(g.nodes[2]).depth = UINT64_MAX; }},
      {"past the end of global", [](graph& g) { std::get<fill_node>(g.nodes[3]).to = {1, 0}; }},
      {"not of 1, 2 or 4 bytes", [](graph& g) { std::get<fill_node>(g.nodes[3]).element_size = 3; }},
      {"names event 2", [](graph& g) { std::get<event_node>(g.nodes[4]).event = 2; }},
      {"names communicator 1",
       [](graph& g) { std::get<collective_node>(g.nodes[6]).calls[1].communicator = 1; }},
      {"a child graph has a collective",
       [](graph& g) { std::get<child_node>(g.nodes[7]).child[0].nodes[0] = g.nodes[6]; }},
      {"names node 9", [](graph& g) { g.edges.push_back({8, 9}); }},
      {"edges repeat", [](graph& g) { g.edges.push_back(g.edges.back()); }},
      {"form a cycle", [](graph& g) { g.edges.push_back({8, 5}); }},
      {"form a cycle", [](graph& g) { g.edges.push_back({8, 8}); }}};
  EXPECT_TRUE(round_trip(sample_graph(1)) == sample_graph(1));
  for (const auto& [words, apply] : cases) {
    graph changed = sample_graph(1);
    apply(changed);
    EXPECT_TRUE(is_refused(words, [&] { round_trip(changed); }));
  }
}

TEST_F(graph_store, an_entry_must_describe_its_graph) {
  const graph_entry base = writer.put(sample_graph(1));
  const graph_entry member = writer.put(sample_graph(2));
  const graph_entry other = writer.put({{empty_node{}}, {}});
  const auto refused = [&](const char* words, const graph_entry& entry) {
    return is_refused(words, [&] { (void)reader.get(entry, stage); });
  };
  EXPECT_TRUE(refused("not the graph", {"", 0, base.nodes + 1, true, base.shape, base.base, base.body}));
  EXPECT_TRUE(refused("not the graph", {"", 0, base.nodes, false, base.shape, base.base, base.body}));
  EXPECT_TRUE(refused("does not line up", {"", 0, base.nodes, true, base.shape, other.body, member.body}));
  EXPECT_TRUE(refused("do not fit", {"", 0, base.nodes, true, base.shape, member.body, member.body}));
  EXPECT_TRUE(refused("graph \"k\" is damaged", {"k", 0, 1, true, other.shape, base.base, base.body}));
}

TEST_F(graph_store, the_writer_takes_graphs_up_to_the_limits_and_no_further) {
  graph nested{{empty_node{}}, {}};
  for (std::uint32_t i = 0; i < limits::graph_nesting; ++i) nested = graph{{child_node{{nested}}}, {}};
  EXPECT_TRUE(round_trip(nested) == nested);
  EXPECT_TRUE(is_refused("16 levels", [&] { (void)writer.put({{child_node{{nested}}}, {}}); }));

  graph wide{{kernel_node{.packed = true, .arguments = std::string(limits::argument_bytes, 'a')}}, {}};
  EXPECT_TRUE(round_trip(wide) == wide);
  std::get<kernel_node>(wide.nodes[0]).arguments += 'a';
  EXPECT_TRUE(is_refused("64.0 KiB", [&] { (void)writer.put(wide); }));

  graph large{std::vector<node>(limits::graph_nodes), {}};
  EXPECT_EQ(round_trip(large).nodes.size(), limits::graph_nodes);
  large.nodes.back() = child_node{{graph{{empty_node{}}, {}}}};
  EXPECT_TRUE(is_refused("500000 nodes", [&] { (void)writer.put(large); }));
}

TEST_F(graph_store, forged_shapes_are_refused_under_a_memory_cap) {
  const auto expect_refusal = [&](const char* words, const shape_record& shape) {
    const graph_entry entry{
        .shape = store.put(wire::encode(shape)), .base = store.put(""), .body = store.put("")};
    expect_refusal_within(64, words, [&] { (void)reader.get(entry, stage); });
  };
  expect_refusal("500000 nodes", {{limits::graph_nodes + 1}, {0}, numbers(limits::graph_nodes + 1)});
  expect_refusal("2000000 edges", {.edge_steps = numbers(limits::graph_edges + 1)});
  expect_refusal("16 levels", {numbers(400'000, 1), {}, numbers(400'000, 6)});
  expect_refusal("do not fit",
                 {numbers(16, 200'000), {}, numbers(200'000, 6)});  // each level claims all the nodes
  expect_refusal("do not fit", {{1ULL << 40}, {0}});
  expect_refusal("do not fit", {{0}, {1ULL << 40}});
  expect_refusal("do not fit", {{1}, {0}, {1}, {0, 1ULL << 40}});
  expect_refusal("node type 7 is unknown", {{1}, {0}, {7}});

  const std::string many_types = "\x1A\x80\x80\x80\x14" + std::string(40 << 20, '\0');
  const graph_entry entry{.shape = store.put(many_types)};
  expect_refusal_within(64, "256.0 MiB in memory", [&] { (void)reader.get(entry, stage); });
}

// A decode step of 38 layers of 12 kernels. Arguments hold weights, which differ by layer; activations and
// sizes, which differ by batch size; and padding, with stack addresses and, in every node, 4 random bytes.
graph transformer_graph(std::uint32_t batch, std::mt19937_64& random) {
  constexpr std::array<std::size_t, 12> sizes{40, 104, 72, 640, 96, 104, 48, 360, 104, 56, 208, 104};
  const std::uint32_t variant = batch / 52;  // libraries choose other kernels, and more, for larger batches
  std::array<std::uint64_t, 8> activations{};
  for (std::uint64_t& each : activations)
    each = sample_weights + (1ULL << 34) + random() % 4096 * 512 * batch;
  const std::uint64_t stack = 0x7FFC'0000'0000 + random() % 64 * 16;
  graph result;
  for (std::uint32_t number = 0; number < 38 * 12 + variant; ++number) {
    const std::uint32_t step = number % 12;
    std::mt19937_64 layout(step * 8 + variant);
    std::mt19937_64 weights(number);
    std::string arguments(sizes[step], '\0');
    for (std::size_t offset = 0; offset < arguments.size(); offset += 8) {
      const std::uint64_t choice = layout();
      const std::array<std::uint64_t, 6> words{activations[choice / 8 % 8],
                                               batch * (choice / 8 % 4096),
                                               choice / 8 % 8192,
                                               stack + choice / 8 % 512 * 8,
                                               0,
                                               0x3F800000};
      set_word(arguments, offset, words[choice % 6]);
    }
    set_word(arguments, 0, sample_weights + weights() % (1 << 24) * 512);
    set_word(arguments, 16, random() << 32 | batch);
    result.nodes.emplace_back(
        kernel_node{step % 2, 0, {batch * (step + 1), 1, 1}, {128, 1, 1}, step * 1024, false, arguments});
    if (number > 0) result.edges.push_back({number - 1, number});
  }
  return result;
}

TEST(graph_size, thirty_five_graphs_with_garbage_take_at_most_16_bytes_a_node) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<graph> graphs;
  for (const std::uint32_t batch : {1, 2, 4}) graphs.push_back(transformer_graph(batch, random));
  for (std::uint32_t batch = 8; batch <= 256; batch += 8) graphs.push_back(transformer_graph(batch, random));
  const temporary_folder folder;
  write_archive(folder / "a", [&](chunk_sink& sink) {
    return index_of(sink, {put_stage(sink, "s", sample_stage(sink), graphs)});
  });

  const archive written(folder / "a");
  const stage_entry& entry = written.index().ranks[0].stages[0];
  const stage_record stage = get_stage(written, entry.record);
  graph_reader reader(written);
  for (std::size_t i = 0; i < graphs.size(); ++i)
    EXPECT_TRUE(reader.get(stage.graphs[i], stage) == graphs[i]);
  std::printf("%.1f bytes a node\n",
              static_cast<double>(written.file_size()) / static_cast<double>(entry.nodes));
  EXPECT_GE(entry.nodes, 16'000U);
  EXPECT_LE(written.file_size(), 16 * entry.nodes);
}

}  // namespace
}  // namespace medusa::testing
