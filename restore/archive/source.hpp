// The archive that a start restores from. This class chooses and opens it, checks and decodes it in the
// background, and has the memory manager allocate at the archive's addresses. Safe on several threads.
#pragma once

#include <future>

#include "restore/archive/read_ahead.hpp"
#include "restore/reporting/miss.hpp"
#include "runtime/process.hpp"
#include "serialization/archive.hpp"

namespace medusa {

class archive_source {
 public:
  archive_source(process_state& process, std::string path) : process_(process), path_(std::move(path)) {}

  // Opens the archive and, once the rank is known, reserves the fixed address range. Call it only after the
  // program has used a GPU. It does not throw: a failure is kept, and `require` throws it later.
  void prepare();
  void set_ranks(std::uint32_t rank, std::uint32_t world_size);

  // Returns this rank's part of the archive. Throws a `miss` unless the archive is undamaged and matches the
  // machine and the ranks.
  [[nodiscard]] const rank_record& require();
  // Throws a `miss` unless the archive is undamaged and matches the machine. Call `prepare` first.
  void require_file();
  // Null unless `prepare` has found an archive for this machine.
  [[nodiscard]] const archive* opened() const;
  [[nodiscard]] const archive& file() const { return *archive_; }
  // The file, with what has been decoded of it so far. Call `require` first.
  [[nodiscard]] read_ahead& decoded() { return *ahead_; }
  // Ends the decoding in the background, and frees its results.
  void stop_reading();
  // Returns a stage's entry from any archive at the path, or nothing if the capture had fewer stages. It is
  // for a stage that begins before the program has used a GPU, when no archive can be chosen yet.
  [[nodiscard]] std::optional<stage_entry> peek(std::uint32_t number) const;
  [[nodiscard]] std::string path() const;

 private:
  void open();
  void start_memory();
  void start_reading(const rank_record& rank);

  process_state& process_;
  std::string path_;
  std::atomic<bool> is_settled_ = false;  // there is nothing more to prepare

  mutable std::mutex mutex_;                                      // guards all that follows
  std::optional<std::pair<std::uint32_t, std::uint32_t>> ranks_;  // the rank and the world size
  std::optional<miss> failure_;
  std::unique_ptr<archive> archive_;
  bool is_chosen_by_rank_ = false;
  // The archive that was opened before the rank was known, if the rank is in another. Threads may still read
  // it.
  std::unique_ptr<archive> passed_over_;
  std::future<void> checked_;  // the result of the thread that verifies the file's checksums

  std::shared_ptr<read_ahead> ahead_;
  const rank_record* reading_ = nullptr;  // the rank that `ahead_` decodes
};

}  // namespace medusa
