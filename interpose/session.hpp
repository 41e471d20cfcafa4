// Medusa in one process: it joins the C API and the hooks to a recorder or a restorer.
#pragma once

#include <medusa/medusa.h>

#include <unordered_set>

#include "capture/graph_recorder.hpp"
#include "restore/unstaged/unstaged_start.hpp"

namespace medusa {

// A call of the C API that fails with this status.
class api_failure : public error {
 public:
  api_failure(medusa_status status, const std::string& message) : error(message), status_(status) {}
  [[nodiscard]] medusa_status status() const { return status_; }

 private:
  medusa_status status_;
};

class session {
 public:
  // Made at first use and never destroyed, so that there is nothing to do at load or at exit.
  [[nodiscard]] static session& get();

  // ---- For the hooks. Safe on several threads.
  process_state process;

  // The same as `get`. A fork after this turns Medusa off in the child, which cannot use CUDA either.
  [[nodiscard]] static session& using_cuda();
  // 0, or 1 + the number of the stage that this thread has open.
  [[nodiscard]] static std::uint32_t stage_id();
  [[nodiscard]] std::uint32_t rank() const { return rank_; }
  // Whether a stage may yet need the allocations and modules that come now.
  [[nodiscard]] bool is_tracking() const {
    return recorder_ || (restorer_->is_active() && !unstaged_->is_over());
  }
  // Call with a GPU known. Whether allocations come from the fixed range.
  [[nodiscard]] bool prepare_memory();
  // These three may be null. The stage is this thread's.
  [[nodiscard]] recorder* recording() { return recorder_ ? &*recorder_ : nullptr; }
  [[nodiscard]] stage_recorder* recording_stage() {
    return stage_id() != 0 && recorder_ ? recorder_->open_stage() : nullptr;
  }
  [[nodiscard]] executable_graphs* library() const { return restorer_ ? restorer_->library() : nullptr; }
  // So may these, which serve a program with no Medusa calls. The first is there while recording, and the
  // second at other times.
  [[nodiscard]] graph_recorder* recording_graphs() { return graph_recorder_ ? &*graph_recorder_ : nullptr; }
  [[nodiscard]] unstaged_start* unstaged() { return unstaged_ ? &*unstaged_ : nullptr; }
  [[nodiscard]] graph_preparer* preparer() const { return unstaged_ ? unstaged_->preparer() : nullptr; }

  // ---- For the C API, with its arguments checked.
  void set_config(const std::string& key, const std::string& value);
  void name_buffer(const std::string& name, range addresses);
  void bind_event(const std::string& name, CUevent event);
  void set_ranks(const rank_group& ranks);
  [[nodiscard]] bool begin_stage(const std::string& name, const void* caller);
  void put_graph(const std::string& key, CUgraph graph, std::uint64_t instantiate_flags);
  void put_value(const std::string& key, std::string_view bytes);
  void end_stage(bool succeeded);
  void ready();
  [[nodiscard]] medusa_mode start_mode() const;
  [[nodiscard]] medusa_outcome last_outcome() const { return outcome_; }
  [[nodiscard]] const std::vector<medusa_range>& list_memory(medusa_memory_list which);
  void always_run(const std::string& reason);
  void put_condition(const std::string& key, std::string_view bytes);
  [[nodiscard]] const std::optional<std::string>& next_condition(const std::string& key);
  void fail_condition(const std::string& reason);
  void set_stage_time(std::uint64_t microseconds);
  [[nodiscard]] bool begin_answers();
  void put_answer(answer_given answer, std::string_view bytes);
  void mark_weights(range addresses);
  void skip_replays();
  void note_cache(const std::string& variable, bool was_filled);

 private:
  session();
  void expect_stages();
  void require_own_stage() const;
  void require_no_stage() const;
  void claim_key(const std::string& key);
  void claim_key(const std::string& key, std::string_view bytes);
  void require_time_for_answers() const;
  // Null unless `medusa capture` compares this start.
  [[nodiscard]] witness* evidence() { return recorder_ ? recorder_->evidence() : restorer_->evidence(); }
  void at_exit();

  std::optional<recorder> recorder_;
  std::optional<restorer> restorer_;
  std::optional<graph_recorder> graph_recorder_;
  std::optional<unstaged_start> unstaged_;
  std::atomic<std::uint32_t> rank_ = 0;

  std::recursive_mutex& mutex_ = process.declared.mutex;
  bool expects_stages_ = false;
  std::uint32_t stages_begun_ = 0;
  std::optional<std::string> open_stage_;
  bool is_restored_ = false;
  digest values_;
  std::unordered_set<std::string> keys_;
  std::vector<std::string> stage_keys_;
  std::unordered_set<std::string> answer_keys_;
  bool is_ready_ = false;
  std::atomic<medusa_outcome> outcome_ = MEDUSA_OUTCOME_NONE;
  std::vector<medusa_range> listed_;
  std::optional<std::string> condition_;
};

}  // namespace medusa
