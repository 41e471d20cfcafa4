// Decodes a rank's stages before they begin, while the program loads its weights. Safe on several threads.
//
// `run` decodes the stages' records and first graphs, and decompresses their images, contents and values. It
// makes no CUDA call. Whatever it has not reached or could not decode is read when the stage begins, and an
// error is reported then.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "restore/archive/prepared_stage.hpp"
#include "serialization/graph_store.hpp"

namespace medusa {

class read_ahead final : public chunk_source {
 public:
  static constexpr std::uint64_t default_budget = 256 << 20;

  // `file` and `stages` must outlive this object. It decompresses at most `budget` bytes in all. Decoded
  // graphs may take another quarter of that.
  read_ahead(const chunk_source& file, const std::vector<stage_entry>& stages,
             std::uint64_t budget = default_budget);

  // These two move a cached result out to the caller, or read the file if there is none. Stages must be
  // taken in their order.
  [[nodiscard]] prepared_stage take_stage(std::uint32_t number);
  [[nodiscard]] std::string get(const chunk_id& id) const override;
  [[nodiscard]] std::uint64_t size_of(const chunk_id& id) const override { return file_.size_of(id); }

  // Returns the records of a stage's values, without taking the stage.
  [[nodiscard]] std::vector<value_record> values_of(std::uint32_t number) const;

  // Reads until all is read, the budget is spent or `stop` is called.
  void run() noexcept;
  // Ends the reading, and frees everything that has not been taken.
  void stop();

 private:
  void read_stage(std::uint32_t number);
  void read_graphs(std::uint32_t number, prepared_stage& prepared);
  void read_shared_parts(std::uint32_t number, prepared_stage& prepared);
  void read_piece(std::uint32_t stage, const chunk_id& id);
  // Returns false once the stage has been taken, or the reading has been stopped.
  [[nodiscard]] bool is_awaited(std::uint32_t stage) const;
  // Subtracts the chunk's size from the budget, or returns false if it does not fit.
  [[nodiscard]] bool pay_for(const chunk_id& id);

  const chunk_source& file_;
  const std::vector<stage_entry>& stages_;

  // Only the thread that calls `run` uses these.
  std::uint64_t budget_;
  std::uint64_t graph_budget_;
  std::set<chunk_id> seen_;           // pieces that have been read, or did not fit
  std::set<std::string> identified_;  // ids of the files that a thread is hashing or has hashed
  std::optional<graph_reader> reader_;
  bool has_met_graphs_ = false;

  mutable std::mutex mutex_;  // guards all that follows
  std::uint32_t first_untaken_ = 0;
  std::vector<std::optional<prepared_stage>> prepared_;  // by the stage's number
  mutable std::map<chunk_id, std::string> pieces_;       // decompressed chunks
};

}  // namespace medusa
