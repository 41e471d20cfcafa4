// What recording and restoring have in common.
//
// It enforces the rules of the C API: the order of the calls, one open stage at a time, and each key used
// once. A program therefore gets the same errors in every start. In the starts of `medusa capture` it also
// keeps the inventory that the comparison needs: memory that the driver has placed, modules, and the kernels
// whose attributes have been set.
#pragma once

#include <unordered_set>

#include "evidence/witness.hpp"
#include "interpose/session/session.hpp"

namespace medusa {

class active_session : public session {
 public:
  [[nodiscard]] bool rejects_bad_arguments() const final { return true; }

  void set_config(const std::string& key, const std::string& value) final;
  void name_buffer(const std::string& name, range addresses) override;
  void bind_event(const std::string& name, CUevent event) final;
  void set_ranks(const rank_group& ranks) override;
  void mark_scratch(range addresses) final { process_.memory.mark_scratch(addresses); }
  void unmark_scratch(range addresses) final { process_.memory.unmark_scratch(addresses); }
  void mark_weights(range addresses) final;

  [[nodiscard]] std::string_view next_condition(const std::string& key) override;
  void fail_condition(const std::string& reason) override;

  [[nodiscard]] bool begin_stage(const std::string& name, const void* caller) final;
  void always_run(const std::string& reason) final;
  [[nodiscard]] std::span<const medusa_range> list_memory(medusa_memory_list which) override;
  void skip_replays() final;
  void note_cache(const std::string& variable, bool was_filled) override;
  void end_stage(bool succeeded) final;
  [[nodiscard]] medusa_outcome last_outcome() const final { return outcome_; }

  // These throw MEDUSA_NOT_FOUND, and name the key.
  [[nodiscard]] CUgraphExec get_graph(const std::string& key) override;
  void launch_graph(const std::string& key, CUstream stream) override;
  [[nodiscard]] CUgraph copy_graph(const std::string& key) override;
  [[nodiscard]] std::string_view get_value(const std::string& key) override;

  [[nodiscard]] bool begin_answers() override;
  void put_answer(const answer_given& answer, std::string_view bytes) final;
  void ready() override;

  [[nodiscard]] std::uint32_t rank() const final { return rank_; }
  void note_obtained(const call_site& site, driver_memory_kind kind, range addresses,
                     CUstream stream) override;
  void note_imported(const call_site& site, std::uint64_t address) final;
  CUresult give_back(const call_site& site, range addresses, const driver_call& call) override;
  void note_module_loaded(void* module, const load_request& request) override;
  void note_function_attribute_set(const call_site& site, CUfunction function,
                                   std::optional<CUfunc_cache> preference) final;
  void note_kernel_attribute_set(const call_site& site, CUkernel kernel, CUdevice ordinal,
                                 std::optional<CUfunc_cache> preference) final;

 protected:
  using api_lock = std::unique_lock<std::recursive_mutex>;

  active_session(process_state& process, bool keeps_inventory);
  ~active_session() = default;

  // ---- The steps in which recording and restoring differ. The API lock is held for all but the last.
  // The program has made its first call that shows that it uses stages, so its graphs are its own business.
  virtual void leave_graphs_to_stages() = 0;
  // Returns the keys of the stage's graphs and values if it is restored, and nothing if it has to run.
  [[nodiscard]] virtual std::optional<std::vector<std::string>> open_stage(const std::string& name,
                                                                           std::uint32_t number,
                                                                           const void* caller) = 0;
  [[nodiscard]] virtual medusa_outcome close_stage(bool succeeded) = 0;
  // Null unless `medusa capture` compares this start.
  [[nodiscard]] virtual witness* evidence() = 0;
  // The calling thread's stage cannot be saved, for this reason.
  virtual void refuse_stage(const std::string& /*reason*/) {}
  // An attribute has been set for a kernel in this context. One of `function` and `kernel` is null.
  virtual void note_configured(const call_site& /*site*/, CUfunction /*function*/, CUkernel /*kernel*/,
                               CUcontext /*context*/, std::optional<CUfunc_cache> /*preference*/) {}

  // These take the API lock, which serialises the C API. The last three throw if the call is out of order.
  [[nodiscard]] api_lock lock_api() { return api_lock(process_.declared.mutex); }
  [[nodiscard]] api_lock lock_in_own_stage();
  [[nodiscard]] api_lock lock_between_stages();
  [[nodiscard]] api_lock lock_for_answers();

  [[nodiscard]] bool is_key_taken(const std::string& key) const { return keys_.contains(key); }
  // Takes a key for the open stage. Throws if the key has been used already.
  void claim_key(const std::string& key);
  [[nodiscard]] std::uint32_t stages_begun() const { return stages_begun_; }

  process_state& process_;

 private:
  void expect_stages();

  const bool keeps_inventory_;
  std::atomic<std::uint32_t> rank_ = 0;
  std::atomic<medusa_outcome> outcome_ = MEDUSA_OUTCOME_NONE;

  // The API lock guards these.
  bool expects_stages_ = false;
  std::uint32_t stages_begun_ = 0;
  std::optional<std::string> open_stage_;  // its name
  std::unordered_set<std::string> keys_;
  std::vector<std::string> stage_keys_;  // those of the open stage, which are free again if it fails
  std::unordered_set<std::string> answer_keys_;
  bool is_ready_ = false;
};

}  // namespace medusa
