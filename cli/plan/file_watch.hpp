// Learns which files one start of a capture uses, in what order, and how much memory its processes hold.
//
// open_log.c reports the files that the processes open. The dynamic loader bypasses it, and a start touches
// only a small part of a large shared object. So the processes' mapped pages are sampled through /proc too.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <set>
#include <unordered_map>

#include "serialization/start_plan.hpp"
#include "support/file.hpp"

namespace medusa::cli {

struct files_used {
  std::vector<read_file_record> reads;  // without those that the start wrote itself
  std::set<std::string> folders;        // of the files that it read or wrote
  std::set<std::string> python_files;   // sources and bytecode
  std::uint64_t program_memory = 0;
};

class file_watch {
 public:
  // `folder` is the start's folder of journals.
  explicit file_watch(const std::string& folder);

  // Samples are spaced so that they take a twentieth of the time at most.
  [[nodiscard]] bool is_due() const { return std::chrono::steady_clock::now() >= next_sample_; }
  void sample(const std::function<std::vector<pid_t>()>& processes);
  [[nodiscard]] files_used result() const;
  [[nodiscard]] std::size_t files_so_far() const { return files_.size(); }

 private:
  struct used_file {
    std::string path;
    std::uint64_t size = 0;  // 0 if there is no point in reading it ahead
    bool is_code = false;
    bool is_whole = false;
    bool was_written = false;
    range_set touched;
  };

  used_file& entry_for(const std::string& path);
  void read_log();
  void sample_mappings(pid_t process);

  file log_;
  std::string unfinished_entry_;
  std::vector<used_file> files_;
  std::unordered_map<std::string, std::size_t> places_;  // in `files_`, by path
  std::uint64_t program_memory_ = 0;
  std::chrono::steady_clock::time_point next_sample_;
};

}  // namespace medusa::cli
