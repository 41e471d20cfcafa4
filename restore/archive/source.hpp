// The archive of a start, from choosing it to following its addresses. Safe on several threads.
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

  // Call with a GPU known. It opens the archive, and once the rank is known starts the fixed range.
  // A failure is kept for the first stage.
  void prepare();
  void set_ranks(std::uint32_t rank, std::uint32_t world_size);

  // This rank's part of an archive that is whole, and matches the machine. Throws a `miss` otherwise.
  [[nodiscard]] const rank_record& require();
  // The same checks, of the file alone. Call `prepare` first.
  void require_file();
  // Null unless `prepare` has found an archive for this machine.
  [[nodiscard]] const archive* opened() const;
  [[nodiscard]] const archive& file() const { return *archive_; }
  // The file, with what has been decoded of it so far. Call `require` first.
  [[nodiscard]] read_ahead& decoded() { return *ahead_; }
  // No more stages will restore.
  void stop_reading();
  // For a stage that begins before there is a GPU to choose an archive by.
  [[nodiscard]] std::optional<stage_entry> peek(std::uint32_t number) const;
  [[nodiscard]] std::string path() const;

 private:
  void open();
  void start_memory();
  void start_reading(const rank_record& rank);

  process_state& process_;
  std::string path_;
  std::atomic<bool> is_settled_ = false;  // there is nothing more to prepare

  mutable std::mutex mutex_;
  std::optional<std::pair<std::uint32_t, std::uint32_t>> ranks_;
  std::optional<miss> failure_;
  std::unique_ptr<archive> archive_;
  std::future<void> checked_;  // a thread reads the whole file while the program loads its weights

  std::shared_ptr<read_ahead> ahead_;
  const rank_record* reading_ = nullptr;
};

}  // namespace medusa
