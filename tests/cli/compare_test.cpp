// What `medusa verify` takes for a difference.
#include "cli/compare.hpp"

#include "tests/serialization/refusal.hpp"
#include "tests/serialization/samples.hpp"
#include "tests/support/files.hpp"

namespace medusa::testing {
namespace {

// The sample, before it is written.
struct start {
  chunk_sink& sink;
  stage_record stage = sample_stage(sink);
  graph saved = sample_graph(4);
  std::string name = "s";
  std::function<void(index_record&)> last_change = [](index_record&) {};

  template <typename Node>
  Node& at(std::size_t number) {
    return std::get<Node>(saved.nodes[number]);
  }
  kernel_node& kernel() { return at<kernel_node>(0); }
  void set_argument(std::size_t offset, std::uint64_t word) { set_word(kernel().arguments, offset, word); }
};

using change = void (*)(start&);

cli::comparison compare(change live, change archived = [](start&) {}) {
  const temporary_folder folder;
  for (const auto& side : {std::pair{"archived", archived}, {"live", live}}) {
    write_archive(folder / side.first, [&](chunk_sink& sink) {
      start made{sink};
      side.second(made);
      index_record index = index_of(sink, {put_stage(sink, made.name, made.stage, {made.saved})});
      made.last_change(index);
      return index;
    });
  }
  return cli::compare_archives(archive(folder / "archived"), archive(folder / "live"),
                               [](const cli::comparison&) {});
}

TEST(compare, explains_the_first_difference) {
  const std::pair<const char*, change> cases[] = {
      {R"(rank 0, stage "s": graph "s/0": node 0 (kernel "attention"): the grid is 4x2x3 in the archive, and 4x2x9 now)",
       [](start& s) { s.kernel().grid[2] = 9; }},
      {"the block is 128x4x1", [](start& s) { s.kernel().block[0] = 64; }},
      {"shared memory is 512", [](start& s) { s.kernel().shared_bytes = 0; }},
      {"the device is 0", [](start& s) { s.kernel().device = 1; }},
      {"launch attributes is [4 = 020101, 8 = 05]", [](start& s) { s.kernel().attributes.pop_back(); }},
      {"the size of the arguments is 40", [](start& s) { s.kernel().arguments += "more"; }},
      {"the kernel is \"attention\"", [](start& s) { s.stage.kernels[0].name = "other"; }},
      {"the kernel's image", [](start& s) { s.stage.modules[0].image.low = 1; }},
      {"function attributes", [](start& s) { s.stage.kernels[0].attributes[0].value = 1; }},
      {"layout of the parameters", [](start& s) { s.stage.kernels[0].parameters[1].size = 8; }},
      {"parameter 1 is 0x4 in the archive, and 0x5 now", [](start& s) { s.set_argument(8, 5); }},
      {"parameter 0 is byte 256 of device buffer \"weights\"",
       [](start& s) { s.set_argument(0, sample_weights); }},
      {"parameter 0 is byte 256", [](start& s) { s.set_argument(0, sample_output + 256); }},
      {"parameter 0 is byte 256", [](start& s) { s.stage.dependencies[0].key.slot = 1; }},
      {"parameter 0 is byte 256", [](start& s) { s.stage.dependencies[0].name = "bias"; }},
      {"the pointer at byte 0 of parameter 2 is byte 64",
       [](start& s) { s.set_argument(16, sample_output); }},
      {"the pointer at byte 0 of parameter 2", [](start& s) { s.set_argument(16, 0); }},
      {"byte 24 of global \"constants\"", [](start& s) { s.kernel().patches[0].target.address = 0; }},
      {"node 2 (copy): the size is 4x3x2", [](start& s) { s.at<copy_node>(2).depth = 1; }},
      {"the source is byte 0 of pinned buffer", [](start& s) { ++s.at<copy_node>(2).from.base.address; }},
      {"the destination is memory type 2", [](start& s) { s.at<copy_node>(2).to.pitch = 64; }},
      {"node 3 (fill): the value is 7", [](start& s) { s.at<fill_node>(3).value = 8; }},
      {"node 3 (fill): the size", [](start& s) { s.at<fill_node>(3).element_size = 2; }},
      {"node 3 (fill): the destination", [](start& s) { s.at<fill_node>(3).to.address += 4; }},
      {"to record event \"done\"", [](start& s) { s.at<event_node>(4).event = 1; }},
      {"ncclAllReduce of 4 elements", [](start& s) { s.at<collective_node>(6).calls[0].reduction = 0; }},
      {"the number of calls is 2", [](start& s) { s.at<collective_node>(6).calls.pop_back(); }},
      {"the receive buffer", [](start& s) { s.at<collective_node>(6).calls[1].receive.address = 0; }},
      {"node 7 (child graph): node 0 is fill",
       [](start& s) { s.at<child_node>(7).child[0].nodes[0] = empty_node{}; }},
      {"the number of nodes is 9", [](start& s) { s.saved.nodes.emplace_back(); }},
      {"edge 0 is from node 0 to node 1 (type 1, port 1 to port 0)",
       [](start& s) { s.saved.edges[0].type = 0; }},
      {"edge 8 is from node 7 to node 8 in the archive, and absent now",
       [](start& s) { s.saved.edges.pop_back(); }},
      {"stage number 1 is \"s\"", [](start& s) { s.name = "t"; }},
      {"value number 2 is \"nothing\"", [](start& s) { s.stage.values.pop_back(); }},
      {"config \"layers\" is \"2\" in the archive, and absent",
       [](start& s) { s.stage.config = put_record(s.sink, config_record{}); }},
      {"another build", [](start& s) { s.stage.files[1].id = "contents 00"; }},
      {"the machine is", [](start& s) { s.last_change = [](index_record& i) { i.machine.driver = "600"; }; }},
      {"ranks is [0 of 1]",
       [](start& s) { s.last_change = [](index_record& i) { i.ranks[0].world_size = 2; }; }},
      {"always runs (why)",
       [](start& s) { s.last_change = [](index_record& i) { i.ranks[0].stages[0].always_runs = "why"; }; }}};
  for (const auto& each : cases)
    EXPECT_TRUE(is_refused<cli::difference>(each.first, [&] { (void)compare(each.second); }));
}

TEST(compare, buffers_may_move_and_lists_may_have_another_order) {
  const cli::comparison totals = compare([](start& s) {
    s.stage.dependencies[0].address += 0x100000;
    s.set_argument(0, sample_weights + 0x100000 + 256);
    std::swap(s.stage.kernels[0], s.stage.kernels[1]);
    std::swap(s.kernel().kernel, s.at<kernel_node>(1).kernel);
    s.stage.files[0].path = "/moved";
  });
  EXPECT_EQ(totals.graphs, 1U);
  EXPECT_EQ(totals.nodes, 12U);
  EXPECT_EQ(totals.unclear_nodes, 0U);
}

TEST(compare, garbage_is_counted_and_is_no_difference) {
  EXPECT_EQ(compare([](start& s) { s.set_argument(24, 0x7FFC12345678); }).first_unclear_kernel, "attention");
  EXPECT_EQ(compare([](start& s) { s.set_argument(24, sample_weights); }).unclear_nodes, 1U);
  EXPECT_EQ(compare([](start& s) { s.set_argument(0, 0x7FFC00000010); },
                    [](start& s) { s.set_argument(0, 0x7FFD00000010); })
                .unclear_nodes,
            1U);
}

TEST(compare, a_changed_value_is_reported_and_a_changed_condition_is_not) {
  const change value = [](start& s) {
    s.stage.values[1].bytes = put_blob(s.sink, "now");
    s.last_change = [](index_record& index) { index.ranks[0].stages[0].values = digest_of("now"); };
  };
  EXPECT_EQ(compare(value).changed_values, std::vector<std::string>{"nothing"});
  EXPECT_TRUE(
      compare([](start& s) { s.stage.values[1].bytes = put_blob(s.sink, "now"); }).changed_values.empty());
}

}  // namespace
}  // namespace medusa::testing
