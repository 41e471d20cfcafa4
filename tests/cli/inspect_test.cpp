// `medusa inspect`, and `medusa verify` without a command.
#include <nlohmann/json.hpp>

#include "tests/cli/fixture.hpp"
#include "tests/serialization/samples.hpp"

namespace medusa::testing {
namespace {

class inspect : public command_test {
 protected:
  inspect() { write_archive(path); }
};

TEST_F(inspect, shows_the_machine_ranks_stages_and_keys) {
  const outcome result = medusa({"inspect", path});
  EXPECT_TRUE(succeeds(
      result, {"2023-11-14T22:13:20Z", sample_machine().gpu, "4.0 TiB at 0x2f0000000000", "rank 2 of 4",
               "stage \"decode\" restores: 3 graphs, 36 nodes; it took 2.5 s to run",
               "config \"model\" = \"tiny\"", "graph \"decode/2\": 12 nodes", "value \"cursor\": 10 bytes",
               "stage \"callback\" always runs: node 3 calls the host"}));
  EXPECT_EQ(occurrences(result.out, "emulated"), 0U);
  EXPECT_EQ(occurrences(medusa({"inspect", path, "--rank", "3"}).out, "rank "), 1U);
  EXPECT_TRUE(fails(medusa({"inspect", path, "--rank", "0"}), {"has no rank 0"}));
}

TEST_F(inspect, prints_json) {
  const auto all = nlohmann::json::parse(medusa({"inspect", path, "--json"}).out);
  EXPECT_EQ(all["range_base"], "0x2f0000000000");
  EXPECT_EQ(all["emulated"], false);
  EXPECT_EQ(all["bytes"]["file"], read_file(path).size());
  EXPECT_EQ(all["ranks"][1]["capture_id"], "fedcba9876543210");
  const auto& stages = all["ranks"][1]["stages"];
  EXPECT_EQ(stages[0]["config"]["model"], "tiny");
  EXPECT_EQ(stages[0]["graphs"][2]["key"], "decode/2");
  EXPECT_EQ(stages[0]["dependencies"][1]["kind"], "pinned");
  EXPECT_TRUE(stages[0]["always_runs"].is_null());
  EXPECT_EQ(stages[1]["always_runs"], "node 3 calls the host");
  EXPECT_EQ(nlohmann::json::parse(medusa({"inspect", output}, {{"MEDUSA_JSON", "1"}}).out),
            nlohmann::json::array({all}));
}

TEST_F(inspect, draws_a_graph) {
  const outcome result = medusa({"inspect", output, "--dot", "decode/2"});
  EXPECT_TRUE(
      succeeds(result, {"digraph", R"(n0 [label="attention\ngrid 8x2x3, block 128x4x1)", "ncclAllReduce of 8",
                        "record event done", "subgraph cluster_n7", "n7_1 -> n7_0;",
                        R"(n0 -> n1 [style=dashed, label="type 1, port 1 to port 0"])"}));
  EXPECT_EQ(occurrences(result.out, " -> "), 9U + 1 + 2);
  EXPECT_TRUE(fails(medusa({"inspect", path, "--dot", "nope"}), {"has no graph \"nope\""}));
  write_archive(output + "/b.medusa");
  EXPECT_TRUE(fails(medusa({"inspect", output, "--dot", "decode/2"}), {"holds 2 archives"}));
}

TEST_F(inspect, a_users_text_stays_text) {
  const std::string odd = "é\"];\n\x1b[2J\\N&lt;\xC2\x9B\xFF";
  write_archive(path, [&](chunk_sink& sink) {
    stage_record stage = sample_stage(sink);
    stage.kernels[0].name = stage.events[0].name = stage.values[0].key = odd;
    stage.config = put_record(sink, config_record{false, {{odd, odd}}});
    index_record index =
        index_of(sink, {put_stage(sink, odd, stage, {sample_graph(1)}), {.name = odd, .always_runs = odd}});
    index.machine = {odd + " emulated", odd};
    index.medusa_version = odd;
    index.created = UINT64_MAX / 2;
    return index;
  });
  const outcome text = medusa({"inspect", path});
  const outcome json = medusa({"inspect", path, "--json"});
  const outcome dot = medusa({"inspect", path, "--dot", odd + "/0"});
  EXPECT_TRUE(succeeds(text, {R"(é"];\x0a\x1b[2J\N&lt;\xc2\x9b\xff)", "2.5 s (emulated)"}));
  EXPECT_TRUE(succeeds(dot, {R"(n0 [label="é\"];\\x0a\\x1b[2J\\N&amp;lt;\\xc2\\x9b\\xff\ngrid)"}));
  EXPECT_EQ(nlohmann::json::parse(json.out)["ranks"][0]["stages"][0]["name"],
            odd.substr(0, odd.size() - 1) + "\uFFFD");
  EXPECT_EQ((text.out + json.out + dot.out).find_first_of("\x1b\x9B\xFF"), std::string::npos);
}

TEST_F(inspect, output_that_is_lost_is_a_failure) {
  EXPECT_TRUE(
      fails(run({"sh", "-c", R"(exec "$0" inspect --json "$1" >&-)", program, path}), {"cannot write"}));
}

TEST_F(inspect, damage_is_refused_and_does_not_hide_a_folders_other_archives) {
  std::string bytes = read_file(path);
  bytes[70] = static_cast<char>(~bytes[70]);
  write_file(output + "/0.medusa", bytes);
  EXPECT_TRUE(fails(medusa({"inspect", output}), {"0.medusa is damaged", "2, 3 of 4"}));
  write_file(output + "/empty\x1b.medusa", "");
  EXPECT_TRUE(fails(medusa({"inspect", output}),
                    {"in 3 files", "empty\\x1b.medusa: 0 bytes, 0 minutes old", "days old", "not recorded"}));
  EXPECT_TRUE(fails(medusa({"inspect", output, "--all"}), {"rank 2 of 4"}));
  const outcome listed = medusa({"inspect", output, "--json"});
  EXPECT_EQ(listed.status, 1);
  const auto files = nlohmann::json::parse(listed.out);
  ASSERT_EQ(files.size(), 3U);
  EXPECT_EQ(files[0]["bytes"]["file"], bytes.size());
  EXPECT_TRUE(files[0].contains("error") && !files[1].contains("error") && files[2].contains("error"));
  EXPECT_GT(files[1]["age_days"], 365);
  EXPECT_TRUE(fails(medusa({"verify", output}),
                    {"0.medusa is damaged", "a.medusa is whole: 2 ranks, 6 stages, 6 graphs"}));
  EXPECT_TRUE(succeeds(medusa({"verify", path})));
  for (const char* name : {"inspect", "verify"}) {
    EXPECT_TRUE(fails(medusa({name, temporary}), {"holds no *.medusa file"}));
    EXPECT_TRUE(fails(medusa({name, folder / "none"}), {"No such file"}));
    EXPECT_TRUE(fails(medusa({name, program}), {"is not a Medusa archive"}));
  }
}

TEST_F(inspect, verify_decodes_what_checksums_cannot_vouch_for) {
  write_archive(path, [](chunk_sink& sink) {
    graph looped = sample_graph(2);
    looped.edges.push_back({8, 0});
    return index_of(sink, {put_stage(sink, "s", sample_stage(sink), {sample_graph(1), looped})});
  });
  const outcome result = medusa(command{"verify", path} + scripted({"say=started"}));
  EXPECT_TRUE(fails(result, {"rank 0, stage \"s\": graph \"s/1\" is damaged: its edges form a cycle"}));
  EXPECT_EQ(result.out, "");
}

}  // namespace
}  // namespace medusa::testing
