#include <fcntl.h>

#include <csignal>
#include <thread>

#include "serialization/archive.hpp"
#include "serialization/archive_writer.hpp"
#include "serialization/full_check.hpp"
#include "serialization/journal_reader.hpp"
#include "tests/serialization/refusal.hpp"
#include "tests/serialization/samples.hpp"
#include "tests/support/files.hpp"

namespace medusa::testing {
namespace {

// Lowers one of this process's limits for a while.
class lowered_limit {
 public:
  lowered_limit(int resource, rlim_t value) : resource_(resource), handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(resource, &before_);
    const rlimit lower{value, before_.rlim_max};
    setrlimit(resource, &lower);
  }
  ~lowered_limit() {
    setrlimit(resource_, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  int resource_;
  void (*handler_)(int);
  rlimit before_{};
};

// Too large to wait for the next entry, even when compressed.
std::string large_chunk() {
  std::string bytes;
  while (bytes.size() < 100'000) bytes += bytes_of(random_number());
  return bytes;
}

class journal : public ::testing::Test {
 protected:
  [[nodiscard]] std::string path() const { return journals_in(folder.path()).at(0); }

  temporary_folder folder;
};

TEST_F(journal, a_reader_gets_each_entry_once_as_it_comes) {
  journal_writer writer(folder.path());
  journal_reader reader(path());
  EXPECT_TRUE(reader.read_new_entries().empty());
  const chunk_id id = writer.put("bytes");
  writer.append(process_began{1, 2, 3, sample_machine(), sample_addresses});
  EXPECT_EQ(std::get<process_began>(reader.read_new_entries().at(0)).machine, sample_machine());
  EXPECT_EQ(reader.get(id), "bytes");

  writer.append(stage_checked{"s", "miss", "code", "why", 7});
  writer.append(became_ready{});
  const std::vector<journal_entry> entries = reader.read_new_entries();
  ASSERT_EQ(entries.size(), 2U);
  EXPECT_EQ(std::get<stage_checked>(entries[0]).message, "why");
  EXPECT_TRUE(std::holds_alternative<became_ready>(entries[1]));
  EXPECT_FALSE(reader.ends_in_a_part());
}

TEST_F(journal, an_entry_comes_after_all_chunks_that_were_put_before_it) {
  journal_writer writer(folder.path());
  const std::vector<std::string> chunks{"first", large_chunk(), "last"};
  for (const std::string& each : chunks) writer.put(each);
  writer.append(became_ready{});
  journal_reader reader(path());
  ASSERT_EQ(reader.read_new_entries().size(), 1U);
  for (const std::string& each : chunks) EXPECT_EQ(reader.get(digest_of(each)), each);
}

TEST_F(journal, threads_store_a_chunk_once_and_lose_no_entry) {
  journal_writer writer(folder.path());
  std::vector<std::jthread> threads(4);
  for (std::jthread& each : threads) {
    each = std::jthread([&] {
      for (std::uint64_t i = 0; i < 50; ++i) {
        writer.put(fmt::format("chunk {};", i));
        writer.append(memory_held{i});
      }
    });
  }
  threads.clear();
  EXPECT_EQ(journal_reader(path()).read_new_entries().size(), 200U);
  const std::string bytes = read_file(path());
  EXPECT_NE(bytes.find("chunk 7;"), std::string::npos);
  EXPECT_EQ(bytes.find("chunk 7;"), bytes.rfind("chunk 7;"));
}

TEST_F(journal, a_cut_leaves_the_whole_entries_before_it_and_a_flip_is_refused) {
  journal_writer writer(folder.path());
  std::vector<std::size_t> ends{read_file(path()).size()};
  for (const char* text : {"one", "two", "three"}) {
    writer.append(warning_given{text});
    ends.push_back(read_file(path()).size());
  }
  const std::string whole = read_file(path());
  for (std::size_t at = 0; at < whole.size(); ++at) {
    const std::string copy = folder / std::to_string(at);
    write_file(copy, whole.substr(0, at));
    journal_reader reader(copy);
    EXPECT_EQ(reader.read_new_entries().size(), (at >= ends[1] ? 1U : 0U) + (at >= ends[2] ? 1U : 0U)) << at;
    EXPECT_EQ(reader.ends_in_a_part(), at != ends[0] && at != ends[1] && at != ends[2]) << at;

    std::string flipped = whole;
    flipped[at] = static_cast<char>(flipped[at] ^ 1);
    write_file(copy + "f", flipped);
    EXPECT_TRUE(is_refused<error>("", [&] { (void)journal_reader(copy + "f").read_new_entries(); })) << at;
  }
}

TEST_F(journal, after_a_failed_write_all_fail_and_the_reader_learns_why) {
  journal_writer writer(folder.path());
  writer.put("stored");
  {
    const lowered_limit full(RLIMIT_FSIZE, read_file(path()).size());
    EXPECT_TRUE(is_refused<error>("File too large", [&] { writer.put(large_chunk()); }));
  }
  EXPECT_TRUE(is_refused<error>("File too large", [&] { writer.append(became_ready{}); }));
  EXPECT_TRUE(is_refused<error>("File too large", [&] { writer.put("stored"); }));
  EXPECT_TRUE(is_refused<error>("File too large", [&] { (void)journal_reader(path()).read_new_entries(); }));
}

TEST_F(journal, a_failure_shows_even_when_not_one_byte_can_be_written) {
  journal_writer writer(folder.path());
  const std::string before = read_file(path());
  {
    const lowered_limit full(RLIMIT_FSIZE, 0);
    EXPECT_THROW(writer.append(became_ready{}), error);
  }
  EXPECT_EQ(read_file(path()), before);
  EXPECT_TRUE(is_refused<error>("could not write its journal",
                                [&] { (void)journal_reader(path()).read_new_entries(); }));
}

TEST_F(journal, a_failure_to_create_it_shows) {
  // Opening a path this long fails, and marking its folder does not.
  std::string long_way = folder.path();
  while (long_way.size() < PATH_MAX - 10) long_way += "/.";
  EXPECT_THROW(journal_writer{long_way}, error);
  EXPECT_TRUE(is_refused<error>("could not create its journal", [&] { (void)journals_in(folder.path()); }));
}

TEST_F(journal, an_archive_gets_what_its_stages_name_and_gets_it_once) {
  stage_entry stage;
  chunk_id unused;
  for (int rank = 0; rank < 2; ++rank) {
    journal_writer writer(folder.path());
    unused = writer.put("of a discarded stage");
    stage = put_stage(writer, "s", sample_stage(writer), {sample_graph(1), sample_graph(2)});
    writer.append(stage_recorded{stage});
  }
  const file out(folder / "a", O_WRONLY | O_CREAT);
  archive_writer writer(out);
  for (const std::string& each : journals_in(folder.path())) {
    journal_reader reader(each);
    (void)reader.read_new_entries();
    writer.copy_stage(reader, stage.record);
  }
  writer.finish(index_of(writer, {stage}));

  const archive written(folder / "a");  // which refuses a chunk that is there twice
  check_all_records(written, written.index());
  EXPECT_TRUE(is_refused("lacks chunk", [&] { (void)written.get(unused); }));
}

}  // namespace
}  // namespace medusa::testing
