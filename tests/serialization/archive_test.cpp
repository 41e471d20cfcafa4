#include "serialization/archive.hpp"

#include <sys/stat.h>

#include <atomic>
#include <thread>

#include "serialization/container.hpp"
#include "serialization/full_check.hpp"
#include "serialization/graph_store.hpp"
#include "serialization/pending_file.hpp"
#include "tests/serialization/refusal.hpp"
#include "tests/serialization/samples.hpp"
#include "tests/support/files.hpp"

namespace medusa::testing {
namespace {

namespace fs = std::filesystem;

// Chunks are named by their contents, so equal ids mean that every field is equal.
void expect_the_sample(const std::string& path) {
  const archive opened(path);
  opened.check_whole();
  check_all_records(opened, opened.index());
  memory_store expected;
  const chunk_id index = put_record(expected, put_sample(expected));
  memory_store again;
  EXPECT_EQ(put_record(again, opened.index()), index);
  for (const auto& [id, bytes] : expected.chunks) EXPECT_EQ(opened.get(id), bytes);

  const rank_record& rank = opened.index().ranks.at(1);
  const stage_record stage = get_stage(opened, rank.stages.at(0).record);
  EXPECT_EQ(put_record(again, stage), rank.stages[0].record);
  EXPECT_EQ(put_record(again, get_layout(opened, rank.layout)), rank.layout);
  EXPECT_EQ(put_record(again, get_config(opened, stage.config)), stage.config);
  EXPECT_EQ(put_record(again, get_names(opened, stage.names)), stage.names);
  graph_reader reader(opened);
  EXPECT_TRUE(reader.get(stage.graphs.at(2), stage) == sample_graph(8));
  EXPECT_TRUE(reader.get(stage.graphs.at(0), stage) == sample_graph(1));
  EXPECT_TRUE(reader.get(stage.graphs.at(1), stage) == sample_graph(2));
}

class archive_file : public ::testing::Test {
 protected:
  archive_file() {
    write_archive(path);
    good = read_file(path);
  }

  // What a start does before it trusts an archive.
  void open_bytes(const std::string& bytes) const {
    fs::remove(path);  // rewriting a file in place makes some file systems flush it
    write_file(path, bytes);
    archive(path).check_whole();
  }

  // With right checksums. The row is that of the first chunk.
  [[nodiscard]] std::string forged(const std::function<void(archive_header&, chunk_row&)>& change) const {
    auto header = from_bytes<archive_header>(good);
    const std::size_t table = good.size() - header.chunks * sizeof(chunk_row);
    auto row = from_bytes<chunk_row>(good.substr(table));
    change(header, row);
    std::string bytes = good;
    bytes.replace(0, sizeof header, bytes_of(header)).replace(table, sizeof row, bytes_of(row));
    repair_checksums(bytes);
    return bytes;
  }

  temporary_folder folder;
  std::string path = folder / "a.medusa";
  std::string good;
};

TEST_F(archive_file, gives_back_what_was_written) { expect_the_sample(path); }

// The file is never written again: it stands for the archives that users have.
TEST(archive_fixture, format_version_1_is_read_whole) {
  expect_the_sample(built("libexec/tests/version-1.medusa"));
}

TEST_F(archive_file, every_truncation_is_refused) {
  for (std::size_t size = 0; size < good.size(); ++size) {
    ASSERT_TRUE(is_refused(size == 0 ? "is empty" : "is truncated", [&] {
      open_bytes(good.substr(0, size));
    })) << size;
  }
  EXPECT_TRUE(is_refused("1 byte after its end", [&] { open_bytes(good + '\0'); }));
}

TEST_F(archive_file, a_flip_of_any_byte_is_refused) {
  for (std::size_t at = 0; at < good.size(); ++at) {
    for (const int mask : {1 << at % 8, 0xFF}) {
      std::string bytes = good;
      bytes[at] = static_cast<char>(bytes[at] ^ mask);
      ASSERT_TRUE(is_refused(at < 8 ? "is not a Medusa archive" : "checksum", [&] { open_bytes(bytes); }))
          << at;
    }
  }
}

// Reading on demand, without check_whole and with the file's own checksums made to agree, still gives no
// wrong byte.
TEST_F(archive_file, a_flip_under_right_checksums_never_changes_a_chunk) {
  memory_store expected;
  (void)put_sample(expected);
  std::size_t refusals = 0;
  for (std::size_t at = 0; at < good.size(); ++at) {
    std::string bytes = good;
    bytes[at] = static_cast<char>(bytes[at] ^ 1 << at % 8);
    repair_checksums(bytes);
    try {
      open_bytes(bytes);
      const archive opened(path);
      for (const auto& [id, chunk] : expected.chunks) ASSERT_EQ(opened.get(id), chunk) << at;
    } catch (const error&) {
      ++refusals;
    }
  }
  EXPECT_GT(refusals, good.size() * 3 / 4);
}

TEST_F(archive_file, a_later_version_is_told_from_damage) {
  const std::string bytes = forged([](archive_header& header, chunk_row&) { header.version = 2; });
  EXPECT_TRUE(is_refused<unknown_archive_version>("has format version 2", [&] { open_bytes(bytes); }));
}

TEST_F(archive_file, forged_sizes_are_refused_under_a_memory_cap) {
  using change = void (*)(archive_header&, chunk_row&);
  const std::pair<const char*, change> cases[] = {
      {"chunks pass the limit", [](archive_header& header, chunk_row&) { header.chunks = UINT32_MAX; }},
      {"larger than the file", [](archive_header& header, chunk_row&) { header.chunks = 1'000'000; }},
      {"is truncated", [](archive_header& header, chunk_row&) { header.file_size = UINT64_MAX; }},
      {"lacks chunk", [](archive_header& header, chunk_row&) { header.index = {}; }},
      {"a chunk twice", [](archive_header& header, chunk_row& row) { row.id = header.index; }},
      {"passes the limit of 128.0 MiB",
       [](archive_header&, chunk_row& row) { row.size = limits::chunk_bytes + 1; }},
      {"not one zstd frame of its size",
       [](archive_header&, chunk_row& row) { row.size = limits::chunk_bytes; }},
      {"does not fit its size", [](archive_header&, chunk_row& row) { row.frame_size = UINT32_MAX; }},
      {"do not fill the file", [](archive_header&, chunk_row& row) { ++row.frame_size; }}};
  for (const auto& [words, apply] : cases) {
    write_file(path, forged(apply));
    expect_refusal_within(8, words, [&] {
      const archive opened(path);
      check_all_records(opened, opened.index());
    });
  }
}

TEST_F(archive_file, the_largest_chunk_of_empty_records_is_refused_under_a_memory_cap) {
  write_archive(path, [](chunk_sink& sink) {
    std::string dependencies("\x3A\x00", 2);
    while (dependencies.size() < limits::chunk_bytes) dependencies += dependencies;
    index_record index = index_of(sink, {{.name = "bomb", .record = sink.put(dependencies)}});
    EXPECT_TRUE(is_refused("passes the limit of 128.0 MiB", [&] { sink.put(dependencies += 'x'); }));
    return index;
  });
  const archive opened(path);
  EXPECT_LT(opened.file_size(), 100'000U);
  expect_refusal_within(160, "stage \"bomb\": a stage's record is damaged: a record passes the limit",
                        [&] { check_all_records(opened, opened.index()); });
}

TEST_F(archive_file, an_open_archive_survives_replacement_and_reports_truncation) {
  const archive opened(path);
  fs::create_hard_link(path, folder / "old");
  pending_file replacement(path);
  replacement.contents().write("something else");
  replacement.publish();
  check_all_records(opened, opened.index());

  fs::resize_file(folder / "old", 70);
  EXPECT_TRUE(is_refused("ends early", [&] { (void)opened.get(opened.index().ranks[0].layout); }));
  EXPECT_TRUE(is_refused("ends early", [&] { opened.check_whole(); }));
}

TEST_F(archive_file, several_threads_read_one_archive) {
  const archive opened(path);
  std::atomic<int> steps = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& each : threads)
    each = std::jthread([&] { check_all_records(opened, opened.index(), [&] { ++steps; }); });
  threads.clear();
  EXPECT_EQ(steps, 4 * 2 * (3 + 3));
}

TEST_F(archive_file, what_is_not_a_file_is_named_without_blocking) {
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(is_refused<error>("not a regular file", [&] { archive(folder / "pipe").check_whole(); }));
  EXPECT_TRUE(is_refused<error>("not a regular file", [&] { archive(folder.path()).check_whole(); }));
  EXPECT_TRUE(is_refused<error>("No such file", [&] { archive(folder / "none").check_whole(); }));
}

TEST_F(archive_file, a_pending_file_shows_only_once_published_and_keeps_permissions) {
  fs::permissions(path, static_cast<fs::perms>(0640));
  pending_file(path).contents().write("dropped");
  EXPECT_EQ(read_file(path), good);
  pending_file pending(path);
  pending.contents().write("new");
  EXPECT_EQ(read_file(path), good);
  pending.publish();
  EXPECT_EQ(read_file(path), "new");
  EXPECT_EQ(fs::status(path).permissions(), static_cast<fs::perms>(0640));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST_F(archive_file, a_folder_lists_its_archives_in_order) {
  for (const char* name : {"c.medusa", "b.medusa", "notes.txt", "._a.medusa", "a.medusa.bak"})
    write_file(folder / name, "");
  EXPECT_EQ(archives_in(folder.path()),
            (std::vector<std::string>{path, folder / "b.medusa", folder / "c.medusa"}));
}

TEST(archive_name, is_a_plain_file_name_that_tells_machines_apart) {
  const std::string name = archive_name_for(sample_machine());
  EXPECT_EQ(name.substr(0, name.size() - 15), "sample-gpu-9.0-132-multiprocessors-580.1-cuda-13.0-");
  EXPECT_TRUE(name.ends_with(".medusa"));
  EXPECT_NE(archive_name_for({"A/B", "1"}), archive_name_for({"a b", "1"}));
  const std::string odd = archive_name_for({"../../\n" + std::string(500, 'x'), std::string(500, '/')});
  EXPECT_TRUE(odd.starts_with('x') && odd.find('/') == std::string::npos && odd.size() < 255) << odd;
}

}  // namespace
}  // namespace medusa::testing
