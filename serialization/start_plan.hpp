// The start plan: what `medusa run` does before and beside the program. docs/start-plan.md describes it.
//
// A plan changes when work happens and never a result, so a reader that ignores it is still right. For that
// reason the index does not name it: it is the chunk before the index, and begins with `plan_magic`.
#pragma once

#include <optional>

#include "serialization/archive.hpp"

namespace medusa {

inline constexpr std::string_view plan_magic = "\x89MEDUSA plan\n";

struct cached_file {
  std::string path;  // relative to the cache's folder
  std::uint32_t mode = 0;
  std::uint64_t modified = 0;  // nanoseconds since 1970
  blob bytes;
};

struct cache_record {
  std::string name;
  std::string folder;  // where the cache was at capture
  std::string gpus;    // the GPUs and the driver that its files are for, or empty if they suit any
  std::vector<cached_file> files;  // in the order in which they were written
};

// A file that the start read.
struct read_file_record {
  std::string path;
  std::uint64_t size = 0;
  std::vector<range> parts;  // offsets and sizes; empty for the whole file
  digest argument;           // of the command's argument that names the file or its folder, if one does
};

// How long one phase took in capture's first start and in its restored one, in microseconds.
struct phase_record {
  std::string name;
  std::uint64_t normal = 0;
  std::uint64_t restored = 0;
};

struct plan_record {
  digest command;
  std::string gpus;
  std::vector<cache_record> caches;
  std::vector<cached_file> start_cache;
  std::vector<read_file_record> reads;  // in the order of their first use
  std::uint64_t program_memory = 0;     // the most that the processes held together, without files' pages
  std::vector<phase_record> phases;
};

// The plan must be the last chunk that is put before the archive is finished.
void put_plan(chunk_sink& sink, const plan_record& plan);
// Returns nothing if the archive has no plan. In the returned plan, no cached file's path leaves its folder.
[[nodiscard]] std::optional<plan_record> get_plan(const archive& opened);
// Reads the plan, if there is one, and all its files. Throws damaged_archive.
void check_plan(const archive& opened);

// Passes a cached file's bytes to `take`, one piece at a time.
void for_each_piece(const chunk_source& source, const cached_file& stored,
                    const std::function<void(std::string_view)>& take);

[[nodiscard]] std::uint64_t size_of(const std::vector<cached_file>& files);
[[nodiscard]] std::uint64_t bytes_to_read(const read_file_record& read);

}  // namespace medusa
