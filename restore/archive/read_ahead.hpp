// Decodes a rank's stages ahead of their use, while the program loads its weights. Safe on several threads.
//
// It decodes their records and their first graphs, and decompresses their images, contents and values. It
// makes no CUDA call. What it has not reached, or cannot decode, is left to the stage, which then reports the
// cause.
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

  // Both references outlive it. It decompresses at most `budget` bytes in all, and decodes graphs
  // that take a quarter as much again.
  read_ahead(const chunk_source& file, const std::vector<stage_entry>& stages,
             std::uint64_t budget = default_budget);

  // These hand over what is ready, and read the file for the rest. Stages are taken in their order.
  [[nodiscard]] prepared_stage take_stage(std::uint32_t number);
  [[nodiscard]] std::string get(const chunk_id& id) const override;
  [[nodiscard]] std::uint64_t size_of(const chunk_id& id) const override { return file_.size_of(id); }

  // For a look at a stage that has not begun.
  [[nodiscard]] std::vector<value_record> values_of(std::uint32_t number) const;

  // Reads until all is read, the budget is spent or `stop` is called.
  void run() noexcept;
  // Lets go of all that has not been taken.
  void stop();

 private:
  void read_stage(std::uint32_t number);
  void read_graphs(std::uint32_t number, prepared_stage& prepared);
  void read_shared_parts(std::uint32_t number, prepared_stage& prepared);
  void read_piece(std::uint32_t stage, const chunk_id& id);
  [[nodiscard]] bool is_awaited(std::uint32_t stage) const;
  [[nodiscard]] bool pay_for(const chunk_id& id);

  const chunk_source& file_;
  const std::vector<stage_entry>& stages_;

  // These belong to `run`.
  std::uint64_t budget_;
  std::uint64_t graph_budget_;
  std::set<chunk_id> seen_;
  std::set<std::string> identified_;
  std::optional<graph_reader> reader_;
  bool has_met_graphs_ = false;

  mutable std::mutex mutex_;
  std::uint32_t first_untaken_ = 0;
  std::vector<std::optional<prepared_stage>> prepared_;  // by number
  mutable std::map<chunk_id, std::string> pieces_;
};

}  // namespace medusa
