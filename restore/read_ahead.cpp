#include "restore/read_ahead.hpp"

#include <utility>

namespace medusa {

read_ahead::read_ahead(const chunk_source& file, const std::vector<stage_entry>& stages, std::uint64_t budget)
    : file_(file), stages_(stages), budget_(budget) {}

stage_record read_ahead::take_stage(std::uint32_t number) {
  std::unique_lock lock(mutex_);
  first_untaken_ = std::max(first_untaken_, number + 1);
  if (auto ready = records_.extract(number)) return std::move(ready.mapped());
  lock.unlock();
  return get_stage(file_, stages_.at(number).record);
}

std::string read_ahead::get(const chunk_id& id) const {
  std::unique_lock lock(mutex_);
  if (auto ready = pieces_.extract(id)) return std::move(ready.mapped());
  lock.unlock();
  return file_.get(id);
}

void read_ahead::stop() {
  const std::lock_guard lock(mutex_);
  first_untaken_ = UINT32_MAX;
  records_.clear();
  pieces_.clear();
}

void read_ahead::run() noexcept {
  try {
    for (std::uint32_t number = 0; number < stages_.size(); ++number) {
      if (is_saved(stages_[number])) read_stage(number);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the stage meets the same failure
  }
}

bool read_ahead::is_awaited(std::uint32_t stage) const {
  const std::lock_guard lock(mutex_);
  return stage >= first_untaken_;
}

bool read_ahead::pay_for(const chunk_id& id) {
  const std::uint64_t size = file_.size_of(id);
  if (size > budget_) return false;
  budget_ -= size;
  return true;
}

void read_ahead::read_stage(std::uint32_t number) {
  if (!is_awaited(number) || !pay_for(stages_[number].record)) return;
  stage_record record = get_stage(file_, stages_[number].record);
  // Graphs are decoded when their turn to be built is near, and a stage does not wait for that.
  std::vector<graph_entry> graphs = std::exchange(record.graphs, {});
  const std::vector<chunk_id> pieces = chunks_of(record);
  record.graphs = std::move(graphs);
  if (const std::lock_guard lock(mutex_); number >= first_untaken_)
    records_.emplace(number, std::move(record));
  for (const chunk_id& id : pieces) read_piece(number, id);
}

void read_ahead::read_piece(std::uint32_t stage, const chunk_id& id) {
  if (!is_awaited(stage) || !seen_.insert(id).second || !pay_for(id)) return;
  std::string bytes = file_.get(id);
  if (const std::lock_guard lock(mutex_); stage >= first_untaken_) pieces_.emplace(id, std::move(bytes));
}

}  // namespace medusa
