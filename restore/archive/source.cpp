#include "restore/archive/source.hpp"

#include "restore/archive/archive_choice.hpp"
#include "restore/reporting/timeline.hpp"
#include "serialization/unstaged.hpp"
#include "support/settings.hpp"
#include "support/thread.hpp"

namespace medusa {

void archive_source::set_ranks(std::uint32_t rank, std::uint32_t world_size) {
  const std::lock_guard lock(mutex_);
  ranks_ = {rank, world_size};
}

void archive_source::open() {
  const timeline_span span("open the archive");
  if (path_.empty()) missed(reason::archive_missing, "{} is not set", settings::archive);
  const auto [rank, world_size] = ranks_.value_or(std::pair(0, 1));
  std::unique_ptr<archive> chosen = choose_archive(path_, process_.machine(), rank, world_size);
  is_chosen_by_rank_ = ranks_.has_value();
  if (archive_ && archive_->path() == chosen->path()) return;
  passed_over_ = std::exchange(archive_, std::move(chosen));
  auto check = std::make_shared<std::packaged_task<void()>>([opened = archive_.get()] {
    const timeline_span checking("read and check the archive");
    opened->check_whole();
  });
  std::future<void> result = check->get_future();
  start_thread("medusa-check", [check] { (*check)(); }).detach();
  checked_ = std::move(result);
}

void archive_source::start_memory() {
  const timeline_span span("reserve the address range");
  const index_record& index = archive_->index();
  const auto [rank, world_size] = ranks_.value_or(std::pair(0, 1));
  const rank_record& chosen = choose_rank(index, rank, world_size);
  if (!settings::is_usable_range(index.addresses))
    throw damaged_archive("its address range is not a usable one");
  process_.memory.start(index.addresses, get_layout(*archive_, chosen.layout).placements);
  start_reading(chosen);
}

// Every chunk is verified as it is read, so this need not wait for the check of the whole file. Images are
// not given to the driver yet: docs/performance.md says why. The thread can be detached because neither the
// archive nor this object is ever destroyed.
void archive_source::start_reading(const rank_record& rank) {
  if (ahead_) ahead_->stop();
  ahead_ = std::make_shared<read_ahead>(*archive_, rank.stages);
  reading_ = &rank;
  try {
    start_thread("medusa-read", [ahead = ahead_] {
      const timeline_span span("decode stages and images");
      ahead->run();
    }).detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): each stage then reads its own
  }
}

void archive_source::stop_reading() {
  const std::lock_guard lock(mutex_);
  if (ahead_) ahead_->stop();
}

void archive_source::prepare() {
  if (is_settled_) return;
  const std::lock_guard lock(mutex_);
  if (is_settled_) return;
  try {
    if (!archive_ || (ranks_ && !is_chosen_by_rank_)) open();
    const std::vector<rank_record>& recorded = archive_->index().ranks;
    if (!unstaged::is_in(archive_->index())) {
      if (!ranks_ && !recorded.empty() && recorded.front().world_size > 1) return;
      start_memory();
    }
  } catch (const std::exception&) {
    failure_ = miss::from_current_exception();
  }
  is_settled_ = true;
}

const archive* archive_source::opened() const {
  const std::lock_guard lock(mutex_);
  return archive_.get();
}

void archive_source::require_file() {
  const std::lock_guard lock(mutex_);
  if (checked_.valid()) {
    const timeline_span span("wait for the archive");
    try {
      checked_.get();
    } catch (const std::exception&) {
      failure_ = miss::from_current_exception();
    }
  }
  if (failure_) throw miss(*failure_);
}

const rank_record& archive_source::require() {
  {
    const std::lock_guard lock(mutex_);
    if (!ranks_) ranks_ = {0, 1};
  }
  prepare();
  require_file();
  const std::lock_guard lock(mutex_);
  if (unstaged::is_in(archive_->index()))
    missed(reason::stage_changed, "the archive was made from a program with no Medusa calls");
  // The program may have set its ranks only after the first allocation chose an archive for one.
  const rank_record& rank = choose_rank(archive_->index(), ranks_->first, ranks_->second);
  if (&rank != reading_) start_reading(rank);
  return rank;
}

std::optional<stage_entry> archive_source::peek(std::uint32_t number) const {
  const std::lock_guard lock(mutex_);
  if (path_.empty()) missed(reason::archive_missing, "{} is not set", settings::archive);
  const auto [rank, world_size] = ranks_.value_or(std::pair(0, 1));
  const std::unique_ptr<archive> any = any_archive(path_, rank, world_size);
  const std::vector<stage_entry>& stages = choose_rank(any->index(), rank, world_size).stages;
  return number < stages.size() ? std::optional(stages[number]) : std::nullopt;
}

std::string archive_source::path() const {
  const std::lock_guard lock(mutex_);
  return archive_ ? archive_->path() : path_;
}

}  // namespace medusa
