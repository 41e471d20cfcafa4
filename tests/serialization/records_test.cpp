#include <random>

#include "tests/serialization/refusal.hpp"
#include "tests/serialization/samples.hpp"

namespace medusa::testing {
namespace {

using namespace std::string_literals;

TEST(records, refuse_what_the_schema_does_not_describe) {
  const std::pair<std::string, const char*> cases[] = {
      {"\x98\x06\x01", "field 99 is unknown"},
      {"\x12\x03\x98\x06\x01", "field 99 is unknown"},  // inside a device
      {"\x08\x00\x08\x00"s, "field 1 is unknown, repeated or out of order"},
      {"\x12\x00\x08\x00"s, "field 1 is unknown, repeated or out of order"},
      {"\x0A\x00"s, "field 1 has the wrong type"},
      {"\x10\x01", "field 2 has the wrong type"},
      {"\x08\x80\x80\x80\x80\x10", "may be at most 4294967295"},
      {"\x1A\x02xy", "a digest has 2 bytes"},
      {"\x62\x02\x18\x04", "field 3 is 4, and may be at most 3"},  // a module's load_call
      {"\x3A\x02\x30\x02", "field 6 is 2, and may be at most 1"},  // a dependency's bool
      {"\x12\x05\x0A", "not protobuf"},
      {"\x08\x80", "not protobuf"},
      {"\x00"s, "not protobuf"},
      {"\x0B", "not protobuf"}};
  for (const auto& each : cases) {
    memory_store store;
    EXPECT_TRUE(is_refused(each.second, [&] { (void)get_stage(store, store.put(each.first)); }));
  }
}

TEST(records, an_inconsistent_stage_is_refused) {
  using change = void (*)(stage_record&);
  const std::pair<const char*, change> cases[] = {
      {"names device 2", [](stage_record& s) { s.device = 2; }},
      {"names device 2", [](stage_record& s) { s.dependencies[0].key.group.device = 2; }},
      {"names device 2", [](stage_record& s) { s.mappings[0].device = 2; }},
      {"names device 2", [](stage_record& s) { s.mappings[0].access[1].device = 2; }},
      {"names device 2", [](stage_record& s) { s.modules[1].device = 2; }},
      {"names device 2", [](stage_record& s) { s.kernels[0].device = 2; }},
      {"names device 2", [](stage_record& s) { s.globals[0].device = 2; }},
      {"names device 2", [](stage_record& s) { s.events[0].device = 2; }},
      {"65 devices pass the limit", [](stage_record& s) { s.devices.resize(65); }},
      {"ordinal is out of range", [](stage_record& s) { s.devices[1].ordinal_offset = INT64_MIN; }},
      {"names module 2", [](stage_record& s) { s.kernels[1].module = 2; }},
      {"names module 2", [](stage_record& s) { s.globals[0].module = 2; }},
      {"names rank 4", [](stage_record& s) { s.communicators[0].rank = 4; }},
      {"names global 1", [](stage_record& s) { s.copies[0].from.global = 2; }},
      {"past the end of global \"constants\"", [](stage_record& s) { s.copies[0].size = 49; }},
      {"past the end of global", [](stage_record& s) { s.contents[0].regions[1].start.address = 61; }},
      {"past the end of global", [](stage_record& s) { s.values[0].patches[0].target.address = 65; }},
      {"a patch lies outside", [](stage_record& s) { s.contents[0].patches[0].offset = 9; }},
      {"a patch lies outside", [](stage_record& s) { s.values[0].patches[0].offset = UINT64_MAX - 3; }},
      {"passes the last address", [](stage_record& s) { s.allocations[0].address = UINT64_MAX; }},
      {"passes the last address", [](stage_record& s) { s.dependencies[0].scratch[0].size = UINT64_MAX; }},
      {"passes the last address", [](stage_record& s) { s.dependencies[2].mapped[0].size = UINT64_MAX; }},
      {"passes the last address", [](stage_record& s) { s.mappings[0].addresses.size = UINT64_MAX; }},
      {"passes the last address", [](stage_record& s) { s.new_names[0].addresses.size = UINT64_MAX; }},
      {"more than 8 bytes of flags", [](stage_record& s) { s.mappings[0].allocation_flags.resize(9); }},
      {"parameters pass the limit", [](stage_record& s) { s.kernels[0].parameters[1].offset = UINT32_MAX; }},
      {"pass the limit of 128.0 MiB",
       [](stage_record& s) { s.contents[1].regions[0].size = limits::chunk_bytes + 1; }},
      {"passes the limit of 2.0 GiB",
       [](stage_record& s) { s.modules[0].parts[0].size = limits::blob_bytes + 1; }},
      {"wrong number of pieces", [](stage_record& s) { s.values[0].bytes.pieces.clear(); }},
      {"500001 nodes pass the limit",
       [](stage_record& s) { s.graphs = {{.nodes = limits::graph_nodes + 1}}; }}};
  memory_store store;
  const stage_record good = sample_stage(store);
  const chunk_id id = put_record(store, good);
  EXPECT_EQ(put_record(store, get_stage(store, id)), id);
  for (const auto& [words, apply] : cases) {
    stage_record stage = good;
    apply(stage);
    EXPECT_TRUE(is_refused(words, [&] { (void)get_stage(store, put_record(store, stage)); }));
  }
}

TEST(records, an_inconsistent_index_layout_or_list_of_names_is_refused) {
  memory_store store;
  index_record index = put_sample(store);
  const auto read_index = [&] { (void)get_index(store, put_record(store, index)); };
  index.ranks[1].rank = 4;
  EXPECT_TRUE(is_refused("names rank 4", read_index));
  index.ranks[1].rank = 2;
  EXPECT_TRUE(is_refused("not sorted", read_index));
  const layout_record layout{{{{{.size = 2}}, UINT64_MAX}}};
  EXPECT_TRUE(is_refused("last address", [&] { (void)get_layout(store, put_record(store, layout)); }));
  const names_record names{{{"x", {2, UINT64_MAX}}}};
  EXPECT_TRUE(is_refused("last address", [&] { (void)get_names(store, put_record(store, names)); }));
}

TEST(records, contents_must_fill_their_regions) {
  memory_store store;
  contents_record contents = sample_stage(store).contents[1];
  EXPECT_EQ(get_contents(store, contents), "pinned");
  contents.regions[0].size = 7;
  EXPECT_TRUE(is_refused("has 6 bytes, and its record says 7", [&] { (void)get_contents(store, contents); }));
}

TEST(records, blobs_round_trip_around_the_size_of_a_piece) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const std::uint64_t size : {0UL, 1UL, limits::piece_bytes, limits::piece_bytes + 1}) {
    std::string bytes(size, 'x');
    for (std::size_t i = 0; i < size; i += 4096) bytes[i] = static_cast<char>(random());
    memory_store store;
    const blob stored = put_blob(store, bytes);
    EXPECT_EQ(stored.pieces.size(), size == 0 ? 0 : size <= limits::piece_bytes ? 1 : 2);
    EXPECT_TRUE(get_blob(store, stored) == bytes) << size;
  }
}

TEST(records, a_blob_that_only_claims_to_be_large_takes_no_memory) {
  memory_store store;
  blob claim{limits::blob_bytes,
             std::vector<chunk_id>(128, store.put(std::string(limits::piece_bytes, 'x')))};
  claim.pieces.back() = store.put("short");
  expect_refusal_within(64, "has 5 bytes", [&] { (void)get_blob(store, claim); });
}

TEST(records, small_input_cannot_decode_to_much_memory) {
  memory_store store;
  std::string empty_dependencies;
  for (int i = 0; i < 4'000'000; ++i) empty_dependencies.append("\x3A\x00", 2);
  const chunk_id id = store.put(empty_dependencies);
  expect_refusal_within(32, "passes the limit of 256.0 MiB in memory", [&] { (void)get_stage(store, id); });
}

}  // namespace
}  // namespace medusa::testing
