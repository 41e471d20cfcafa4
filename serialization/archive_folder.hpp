// The archives of a folder, and the order in which to try them.
//
// A capture on several hosts leaves one archive for each host. Those archives share a capture id, and the
// capture is complete when they hold all the ranks between them. Every process that reads the same folder
// finds the same order, so ranks choose the same capture without asking each other.
#pragma once

#include <functional>

#include "serialization/archive.hpp"

namespace medusa {

// The name that `medusa capture` gives this archive in a folder. It has the machine and the origin's `tag`.
// An archive that holds only some of a job's ranks has its capture id and its first rank in place of the tag.
[[nodiscard]] std::string archive_name_for(const index_record& index, const std::string& tag);
// Whether the file's name begins as those of this machine's archives do.
[[nodiscard]] bool is_named_for(const std::string& path, const machine_record& machine);

// Throws if the text is a URL such as s3://bucket/key. The message says what to do instead.
void require_no_url(const std::string& path);

[[nodiscard]] bool holds_all_ranks(const index_record& index);
[[nodiscard]] bool holds_rank(const index_record& index, std::uint32_t rank, std::uint32_t world_size);
// Whether both archives are for the same number of ranks on the same kind of machine.
[[nodiscard]] bool serve_the_same_job(const index_record& first, const index_record& second);
// Whether both archives hold some of the ranks of one capture on several hosts.
[[nodiscard]] bool are_parts_of_one_capture(const index_record& first, const index_record& second);

struct listed_archive {
  std::unique_ptr<archive> file;
  std::uint64_t ranks_lacking = 0;  // how many ranks of its capture are in none of the listed archives
  std::uint64_t captured = 0;       // when the last archive of its capture was made, in Unix time
  bool has_given_name = false;      // the file has the name that `medusa capture` gave it

  [[nodiscard]] const index_record& index() const { return file->index(); }
};

// Complete captures are better than others, then files with their given names than renamed ones, and then
// newer captures than older ones.
[[nodiscard]] bool is_better(const listed_archive& first, const listed_archive& second);

// Opens the archives, and returns the best first. For a file that cannot be opened, it calls `on_failure`, if
// given, with the path and the error, which is still being handled.
[[nodiscard]] std::vector<listed_archive> list_archives(
    const std::vector<std::string>& paths,
    const std::function<void(const std::string&, const error&)>& on_failure = {});

// Lists the archive at `path`, or those in that folder. What cannot be read is left out, and a folder that
// allows no listing gives an empty list. `on_failure` is as for `list_archives`.
[[nodiscard]] std::vector<listed_archive> readable_archives(
    const std::string& path, const std::function<void(const std::string&, const error&)>& on_failure = {});

}  // namespace medusa
