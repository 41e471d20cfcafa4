#include "tests/serialization/samples.hpp"

#include <fcntl.h>

#include "serialization/archive_writer.hpp"
#include "serialization/graph_store.hpp"

namespace medusa::testing {
namespace {

constexpr std::uint64_t pinned = sample_addresses.address + 0x400000;
constexpr std::uint64_t reserved = sample_addresses.address + 0x600000;
constexpr std::uint64_t imported = sample_addresses.address + 0xA00000;

void add_memory(stage_record& stage, chunk_sink& sink) {
  stage.new_names = {{"output", {sample_output, 4096}}};
  stage.dependencies = {
      {.key = {{0, memory_kind::device, 0, 65536}, 2},
       .address = sample_weights,
       .order = 1,
       .siblings = 3,
       .exported = true,
       .scratch = {{sample_weights + 512, 128}},
       .name = "weights"},
      {.key = {{0, memory_kind::pinned, 0, 256}, 0}, .address = pinned, .siblings = 1, .flags = 2},
      {.key = {{0, memory_kind::reservation, 0, 4 << 20}, 0},
       .address = reserved,
       .siblings = 1,
       .mapped = {{reserved, 2 << 20}}}};
  stage.allocations = {
      {.key = {{1, memory_kind::device, 1, 4096}, 0}, .address = sample_output, .siblings = 1},
      {.key = {{1, memory_kind::imported, 0, 8192}, 0},
       .address = imported,
       .siblings = 1,
       .peer_rank = 3,
       .peer_address = sample_weights + 0x10000}};
  stage.mappings = {{{reserved + (2 << 20), 2 << 20}, 1, 1, std::string("\0\1", 2), {{0, 3}, {1, 1}}}};
  stage.copies = {{{0, sample_weights}, {1, 16}, 32}};
  stage.contents = {{{{{0, sample_output}, 12}, {{1, 0}, 4}},
                     sink.put(std::string("table\0\0\0\0\0\0\0\0end", 16)),
                     {{5, {1, 8}}},
                     false},
                    {{{{0, pinned}, 6}}, sink.put("pinned"), {}, true}};
}

void add_code(stage_record& stage, chunk_sink& sink) {
  const std::string image = ".version 8.0\n// stands for a module's image\n";
  stage.files = {{"build-id 0123abcd", "/opt/engine/bin/engine", "engine"},
                 {"contents 4567ef01", "/opt/engine/lib/kernels.cubin", "../lib/kernels.cubin"}};
  stage.modules = {{digest_of(image),
                    image.size(),
                    load_call::module_data_with_options,
                    {{7, 4}},
                    1,
                    2,
                    "engine",
                    {put_blob(sink, image), put_blob(sink, "its second part")},
                    2},
                   {.image = digest_of("loaded earlier"),
                    .image_size = 14,
                    .call = load_call::library_data,
                    .origin = "kernels.cubin"}};
  stage.kernels = {{0, "attention", 0, false, {{0, 8}, {8, 4}, {16, 24}}, {{8, 98304}, {9, -1}}},
                   {1, "gemm", 1, true, {{0, 16}}, {}}};
  stage.globals = {{0, "constants", 1, 64}};
  stage.events = {{"done", 2, 0}, {"", 1, 1}};
  stage.communicators = {{1, 2, 4}};
}

}  // namespace

chunk_id memory_store::put(std::string_view bytes) {
  return chunks.emplace(digest_of(bytes), bytes).first->first;
}

std::string memory_store::get(const chunk_id& id) const {
  const auto found = chunks.find(id);
  if (found == chunks.end()) throw damaged_archive("it lacks a chunk");
  return found->second;
}

machine_record sample_machine() { return {"Sample GPU (9.0, 132 multiprocessors)", "580.1 (CUDA 13.0)"}; }

void set_word(std::string& bytes, std::size_t offset, std::uint64_t word) {
  bytes.replace(offset, 8, bytes_of(word));
}

graph sample_graph(std::uint32_t batch) {
  std::string arguments(40, '\0');
  set_word(arguments, 0, sample_weights + 256);
  set_word(arguments, 8, batch);
  set_word(arguments, 16, sample_output + 16 * batch);
  set_word(arguments, 24, 0xDEADBEEF * std::uint64_t{batch});
  const fill_node fill{1, {0, sample_output + 1024}, 64, 7, 4, batch, 2};
  const graph inner{{fill, child_node{{graph{{empty_node{}}, {}}}}}, {{1, 0}}};
  return {
      {kernel_node{0,
                   0,
                   {batch, 2, 3},
                   {128, 4, 1},
                   512,
                   false,
                   arguments,
                   {{32, {1, 24}}},
                   {{4, "\2\1\1"}, {8, "\5"}}},
       kernel_node{1, 1, {1, 1, 1}, {32, 1, 1}, 0, true, std::string(12 + batch, 'p'), {}, {}},
       copy_node{0, {{0, pinned}, 1, 1, 2, 1, 16, 5}, {{0, sample_output}, 2, 3, 1, 2, 32, 6}, batch, 3, 2},
       fill, event_node{false, 0}, event_node{true, 1},
       collective_node{
           1,
           {{collective::all_reduce, 0, {0, sample_output}, {0, sample_output + 512}, batch, 7, 2, 0},
            {collective::receive, 0, {}, {1, 8}, 4, 1, 0, 3}}},
       child_node{{inner}}, empty_node{}},
      {{0, 1, 1, 0, 1}, {0, 2}, {1, 3}, {2, 3}, {3, 4}, {4, 6}, {5, 4}, {6, 7, 2, 1, 0}, {7, 8}}};
}

stage_record sample_stage(chunk_sink& sink) {
  stage_record stage{.device = 1, .devices = {{sample_machine().gpu, 0}, {sample_machine().gpu, -1}}};
  stage.config = put_record(sink, config_record{false, {{"layers", "2"}, {"model", "tiny"}}});
  stage.names = put_record(sink, names_record{{{"weights", {sample_weights, 65536}}}});
  add_memory(stage, sink);
  add_code(stage, sink);
  stage.values = {{"cursor", put_blob(sink, std::string("at\0\0\0\0\0\0\0\0", 10)), {{2, {1, 64}}}},
                  {"nothing", {}, {}}};
  return stage;
}

stage_entry put_stage(chunk_sink& sink, const std::string& name, stage_record stage,
                      const std::vector<graph>& graphs) {
  stage_entry entry{
      .name = name, .values = digest_of("values"), .graphs = graphs.size(), .microseconds = 2'500'000};
  graph_writer writer(sink);
  for (const graph& each : graphs) {
    graph_entry stored = writer.put(each);
    stored.key = fmt::format("{}/{}", name, stage.graphs.size());
    stored.instantiate_flags = 8;
    entry.nodes += stored.nodes;
    stage.graphs.push_back(stored);
  }
  entry.record = put_record(sink, stage);
  return entry;
}

index_record index_of(chunk_sink& sink, std::vector<stage_entry> stages) {
  const layout_record layout{{{{{0, memory_kind::device, 0, 65536}, 2}, sample_weights},
                              {{{1, memory_kind::device, 1, 4096}, 0}, sample_output}}};
  return {"0.1.0",
          1'700'000'000,
          sample_machine(),
          sample_addresses,
          {{0, 1, 0xFEDCBA9876543210, put_record(sink, layout), std::move(stages)}}};
}

index_record put_sample(chunk_sink& sink) {
  stage_entry decode =
      put_stage(sink, "decode", sample_stage(sink), {sample_graph(1), sample_graph(2), sample_graph(8)});
  decode.memory = {true, 80ULL << 30, 1 << 20, 3 << 20, 5 << 20};
  index_record index =
      index_of(sink, {decode,
                      {.name = "callback", .always_runs = "node 3 calls the host"},
                      {.name = "attempt", .always_runs = "it was discarded", .discarded = true}});
  index.ranks.push_back(index.ranks.front());
  for (std::uint32_t i = 0; i < 2; ++i) {
    index.ranks[i].rank = 2 + i;
    index.ranks[i].world_size = 4;
  }
  return index;
}

void write_archive(const std::string& path, const std::function<index_record(chunk_sink&)>& fill) {
  const file out(path, O_WRONLY | O_CREAT | O_TRUNC);
  archive_writer writer(out);
  writer.finish(fill(writer));
}

void repair_checksums(std::string& archive_bytes) {
  const std::string_view all = archive_bytes;
  if (all.size() < sizeof(archive_header)) return;
  auto header = from_bytes<archive_header>(archive_bytes);
  if (const std::size_t size = header.chunks * sizeof(chunk_row); size <= all.size() - sizeof header) {
    const std::size_t table = all.size() - size;
    std::size_t frame = sizeof header;
    for (std::size_t at = table; at < all.size() && frame <= table; at += sizeof(chunk_row)) {
      auto row = from_bytes<chunk_row>(all.substr(at));
      row.checksum = checksum_of(all.substr(frame, row.frame_size));
      std::memcpy(archive_bytes.data() + at, &row, sizeof row);
      frame += row.frame_size;
    }
    header.table = digest_of(all.substr(table));
  }
  header.checksum = checksum_for(header);
  std::memcpy(archive_bytes.data(), &header, sizeof header);
}

}  // namespace medusa::testing
