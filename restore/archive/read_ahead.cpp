#include "restore/archive/read_ahead.hpp"

#include <utility>

#include "restore/reporting/timeline.hpp"
#include "runtime/driver/objects.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

// A stage becomes available only when its graphs are decoded, and later stages wait behind it. So the number
// of nodes that are decoded ahead is limited.
constexpr std::uint64_t most_nodes_of_a_stage = 1 << 15;
constexpr std::size_t most_shared_bases = 32;

}  // namespace

read_ahead::read_ahead(const chunk_source& file, const std::vector<stage_entry>& stages, std::uint64_t budget)
    : file_(file), stages_(stages), budget_(budget), graph_budget_(budget / 4), prepared_(stages.size()) {}

prepared_stage read_ahead::take_stage(std::uint32_t number) {
  std::unique_lock lock(mutex_);
  first_untaken_ = std::max(first_untaken_, number + 1);
  std::optional<prepared_stage> taken = std::exchange(prepared_.at(number), std::nullopt);
  lock.unlock();
  if (!taken) taken.emplace(get_stage(file_, stages_[number].record));
  taken->record_id = stages_[number].record;
  return std::move(*taken);
}

std::vector<value_record> read_ahead::values_of(std::uint32_t number) const {
  std::unique_lock lock(mutex_);
  if (const std::optional<prepared_stage>& ready = prepared_.at(number)) return ready->stage->record.values;
  lock.unlock();
  return get_stage(file_, stages_[number].record).values;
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
  for (std::optional<prepared_stage>& one : prepared_) one.reset();
  pieces_.clear();
}

void read_ahead::run() noexcept {
  try {
    reader_.emplace(file_);
    for (std::uint32_t number = 0; number < stages_.size(); ++number) {
      if (is_saved(stages_[number])) read_stage(number);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the stage meets the same failure
  }
  reader_.reset();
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
  for (const file_record& one : record.files) {
    if (!is_known_by_contents(one) || !identified_.insert(one.id).second) continue;
    start_thread("medusa-identify", [one] {
      const timeline_span span("read a file with no build id:", file_name(one.path));
      identify_early(one);
    }).detach();
  }
  // The graphs' chunks are left out of the pieces, because read_graphs decodes them.
  std::vector<graph_entry> graphs = std::exchange(record.graphs, {});
  const std::vector<chunk_id> pieces = chunks_of(record);
  record.graphs = std::move(graphs);
  for (const chunk_id& id : pieces) read_piece(number, id);
  prepared_stage prepared(std::move(record));
  read_graphs(number, prepared);
  read_shared_parts(number, prepared);
  if (const std::lock_guard lock(mutex_); number >= first_untaken_) prepared_[number] = std::move(prepared);
}

// Decodes the stage's first graphs, as far as the limits allow. The others are decoded when they are built.
void read_ahead::read_graphs(std::uint32_t number, prepared_stage& prepared) {
  const stage_record& record = prepared.stage->record;
  std::uint64_t nodes = 0;
  for (const graph_entry& entry : record.graphs) {
    const std::uint64_t size = file_.size_of(entry.body) + entry.nodes * (sizeof(node) + sizeof(edge));
    nodes += entry.nodes;
    if (entry.has_collectives || size > graph_budget_ || nodes > most_nodes_of_a_stage || !is_awaited(number))
      return;
    graph_budget_ -= size;
    prepared.graphs.push_back(reader_->get(entry, record));
  }
}

// The program may launch any graph first, and then waits while that graph is decoded. To shorten the wait,
// this caches the shapes and bases that the undecoded graphs share. It does so only for the first stage with
// graphs, because the graph builder takes over that stage's reader.
void read_ahead::read_shared_parts(std::uint32_t number, prepared_stage& prepared) {
  const std::vector<graph_entry>& graphs = prepared.stage->record.graphs;
  if (graphs.empty() || std::exchange(has_met_graphs_, true) || prepared.graphs.size() == graphs.size())
    return;
  std::set<chunk_id> bases;
  for (std::size_t i = prepared.graphs.size(); i < graphs.size() && bases.size() < most_shared_bases; ++i) {
    if (!bases.insert(graphs[i].base).second) continue;
    if (!is_awaited(number) || !pay_for(graphs[i].base)) break;
    reader_->keep_shared_parts(graphs[i]);
  }
  prepared.reader = std::exchange(*reader_, graph_reader(file_));
}

void read_ahead::read_piece(std::uint32_t stage, const chunk_id& id) {
  if (!is_awaited(stage) || !seen_.insert(id).second || !pay_for(id)) return;
  std::string bytes = file_.get(id);
  if (const std::lock_guard lock(mutex_); stage >= first_untaken_) pieces_.emplace(id, std::move(bytes));
}

}  // namespace medusa
