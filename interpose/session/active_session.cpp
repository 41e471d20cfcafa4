#include "interpose/session/active_session.hpp"

#include "interpose/session/phases.hpp"
#include "support/exit.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

constinit thread_local std::uint32_t thread_stage_id = 0;

template <typename... Arguments>
[[noreturn]] void reject(medusa_status status, fmt::format_string<Arguments...> format,
                         Arguments&&... arguments) {
  throw api_failure(status, fmt::format(format, std::forward<Arguments>(arguments)...));
}

[[noreturn]] void not_restored(const char* kind, const std::string& key) {
  reject(MEDUSA_NOT_FOUND, "no {} {} has been restored", kind, in_quotes(key));
}

}  // namespace

std::uint32_t current_stage_id() { return thread_stage_id; }

active_session::active_session(process_state& process, bool keeps_inventory)
    : process_(process), keeps_inventory_(keeps_inventory) {
  if (keeps_inventory) process.modules.keep_images();
}

// ---- The rules

active_session::api_lock active_session::lock_in_own_stage() {
  api_lock lock = lock_api();
  if (!open_stage_) reject(MEDUSA_INVALID_STATE, "no stage is open");
  if (current_stage_id() == 0)
    reject(MEDUSA_INVALID_STATE, "stage {} belongs to another thread", in_quotes(*open_stage_));
  return lock;
}

active_session::api_lock active_session::lock_between_stages() {
  api_lock lock = lock_api();
  if (open_stage_)
    reject(MEDUSA_INVALID_STATE, "it is for the next stage, and stage {} is open", in_quotes(*open_stage_));
  return lock;
}

active_session::api_lock active_session::lock_for_answers() {
  api_lock lock = lock_api();
  if (open_stage_) {
    reject(MEDUSA_INVALID_STATE, "answers are given outside stages, and stage {} is open",
           in_quotes(*open_stage_));
  }
  if (is_ready_) reject(MEDUSA_INVALID_STATE, "answers are given before medusa_ready");
  return lock;
}

void active_session::claim_key(const std::string& key) {
  if (!keys_.insert(key).second)
    reject(MEDUSA_INVALID_ARGUMENT, "key {} has been used already", in_quotes(key));
  stage_keys_.push_back(key);
}

// A process that declares anything is taken to use stages, even if it has not begun one yet.
void active_session::expect_stages() {
  if (!std::exchange(expects_stages_, true)) leave_graphs_to_stages();
}

// ---- What the program declares

void active_session::set_config(const std::string& key, const std::string& value) {
  const api_lock lock = lock_api();
  expect_stages();
  if (current_stage_id() != 0) {
    refuse_stage(fmt::format("it sets config {} after it has begun", in_quotes(key)));
    reject(MEDUSA_INVALID_STATE, "config {} is set inside stage {}, which a restore skips; set it before",
           in_quotes(key), in_quotes(*open_stage_));
  }
  process_.declared.config.set(key, value);
}

void active_session::name_buffer(const std::string& name, range addresses) {
  const api_lock lock = lock_api();
  expect_stages();
  process_.declared.buffers.set(name, addresses);
}

void active_session::bind_event(const std::string& name, CUevent event) {
  const api_lock lock = lock_api();
  expect_stages();
  if (current_stage_id() != 0) {
    refuse_stage(fmt::format("it binds event {} after it has begun", in_quotes(name)));
    reject(MEDUSA_INVALID_STATE, "event {} is bound inside stage {}, which a restore skips; bind it before",
           in_quotes(name), in_quotes(*open_stage_));
  }
  process_.declared.events.set(name, event);
}

void active_session::set_ranks(const rank_group& ranks) {
  const api_lock lock = lock_api();
  expect_stages();
  rank_group& current = process_.declared.ranks;
  if (ranks.rank != current.rank || ranks.world_size != current.world_size) {
    if (stages_begun_ != 0) reject(MEDUSA_INVALID_STATE, "the ranks cannot change once a stage has begun");
    if (current.world_size != 1)
      reject(MEDUSA_INVALID_STATE, "this process is already rank {} of {}", current.rank, current.world_size);
    process_.memory.disown_live();
  }
  current = ranks;
  rank_ = ranks.rank;
}

void active_session::mark_weights(range addresses) {
  const api_lock lock = lock_api();
  process_.declared.weights.add(addresses);
}

// ---- Stages

std::string_view active_session::next_condition(const std::string& key) {
  const api_lock lock = lock_between_stages();
  reject(MEDUSA_NOT_FOUND, "the next stage has no condition {}", in_quotes(key));
}

void active_session::fail_condition(const std::string&) { const api_lock lock = lock_between_stages(); }

bool active_session::begin_stage(const std::string& name, const void* caller) {
  static_cast<void>(using_cuda());
  const api_lock lock = lock_api();
  expect_stages();
  if (open_stage_) {
    reject(MEDUSA_INVALID_STATE, "stage {} cannot begin while stage {} is open: stages do not nest",
           in_quotes(name), in_quotes(*open_stage_));
  }
  // Exit handlers run last to first, so this one stops the builder before the driver shuts down.
  if (stages_begun_ == 0) run_at_exit([this] { at_exit(); });
  pass_milestone(milestone::first_stage);
  const std::uint32_t number = stages_begun_++;
  open_stage_ = name;
  stage_keys_.clear();
  scope_exit close([&] { open_stage_.reset(); });

  std::optional<std::vector<std::string>> restored_keys = open_stage(name, number, caller);
  if (restored_keys) stage_keys_ = std::move(*restored_keys);
  keys_.insert(stage_keys_.begin(), stage_keys_.end());
  close.dismiss();
  thread_stage_id = number + 1;
  return restored_keys.has_value();
}

void active_session::always_run(const std::string& reason) {
  const api_lock lock = lock_in_own_stage();
  refuse_stage(reason);
}

std::span<const medusa_range> active_session::list_memory(medusa_memory_list) {
  const api_lock lock = lock_in_own_stage();
  return {};
}

void active_session::skip_replays() {
  const api_lock lock = lock_in_own_stage();
  if (evidence() != nullptr) evidence()->skip_replays();
}

void active_session::note_cache(const std::string&, bool) {
  const api_lock lock = lock_in_own_stage();
  if (evidence() != nullptr) evidence()->note_cache();
}

void active_session::end_stage(bool succeeded) {
  const api_lock lock = lock_in_own_stage();
  thread_stage_id = 0;
  open_stage_.reset();
  if (!succeeded) {
    for (const std::string& key : stage_keys_) keys_.erase(key);
  }
  outcome_ = close_stage(succeeded);
}

CUgraphExec active_session::get_graph(const std::string& key) { not_restored("graph", key); }
void active_session::launch_graph(const std::string& key, CUstream) {
  static_cast<void>(active_session::get_graph(key));  // it reports that there is no such graph
}

CUgraph active_session::copy_graph(const std::string& key) { not_restored("graph", key); }
std::string_view active_session::get_value(const std::string& key) { not_restored("value", key); }

// ---- The end of the start

bool active_session::begin_answers() {
  const api_lock lock = lock_for_answers();
  if (evidence() == nullptr) return false;
  evidence()->begin_answers();
  return true;
}

void active_session::put_answer(const answer_given& answer, std::string_view bytes) {
  const api_lock lock = lock_for_answers();
  if (!answer_keys_.insert(answer.key).second)
    reject(MEDUSA_INVALID_ARGUMENT, "answer {} has been given already", in_quotes(answer.key));
  if (evidence() != nullptr) evidence()->put_answer(answer, bytes);
}

void active_session::ready() {
  const api_lock lock = lock_api();
  if (open_stage_) {
    reject(MEDUSA_INVALID_STATE, "the program cannot be ready while stage {} is open",
           in_quotes(*open_stage_));
  }
  is_ready_ = stages_begun_ != 0;
  if (is_ready_) pass_milestone(milestone::ready);
}

// ---- The inventory

void active_session::note_obtained(const call_site& site, driver_memory_kind kind, range addresses,
                                   CUstream stream) {
  if (!keeps_inventory_ || addresses.size == 0) return;
  if (stream != nullptr && stream_capture_of(stream))
    return process_.driver_memory.add_graph_addresses(addresses);
  CUcontext context = nullptr;
  MEDUSA_TRY(cuCtxGetCurrent, &context);
  process_.driver_memory.add({addresses, kind, context, current_stage_id(), is_for_nccl_itself(site.caller)});
}

void active_session::note_imported(const call_site& site, std::uint64_t address) {
  CUdeviceptr base = 0;
  std::size_t size = 0;
  if (keeps_inventory_ && MEDUSA_TRY(cuMemGetAddressRange, &base, &size, address) == CUDA_SUCCESS)
    note_obtained(site, driver_memory_kind::imported, {address, base + size - address}, nullptr);
}

// The allocations are looked up first, because another thread may get their addresses once they are freed.
CUresult active_session::give_back(const call_site&, range addresses, const driver_call& call) {
  if (!keeps_inventory_) return call();
  const std::vector<driver_allocation> returned = process_.driver_memory.starting_in(addresses);
  const CUresult status = call();
  if (status != CUDA_SUCCESS) return status;
  for (const driver_allocation& one : returned) process_.driver_memory.remove(one);
  return status;
}

void active_session::note_module_loaded(void* module, const load_request& request) {
  if (keeps_inventory_ || is_tracking()) process_.modules.add(module, request);
}

void active_session::note_function_attribute_set(const call_site& site, CUfunction function,
                                                 std::optional<CUfunc_cache> preference) {
  if (!keeps_inventory_) return;
  // Newer drivers take a CUkernel in place of a function.
  CUmodule module = nullptr;
  CUkernel kernel = nullptr;
  if (MEDUSA_TRY(cuFuncGetModule, &module, function) != CUDA_SUCCESS)
    kernel = reinterpret_cast<CUkernel>(std::exchange(function, nullptr));
  if (CUdevice ordinal = 0; MEDUSA_TRY(cuCtxGetDevice, &ordinal) == CUDA_SUCCESS)
    process_.modules.note_configured(function, kernel, ordinal);
  note_configured(site, function, kernel, current_context(), preference);
}

void active_session::note_kernel_attribute_set(const call_site& site, CUkernel kernel, CUdevice ordinal,
                                               std::optional<CUfunc_cache> preference) {
  if (!keeps_inventory_) return;
  process_.modules.note_configured(nullptr, kernel, ordinal);
  // Programs set a kernel's attributes for every GPU. A GPU that the process has not used does not matter.
  const std::optional<std::uint32_t> device = process_.devices.known_ordinal(ordinal);
  if (CUcontext context = device ? process_.devices.context_or_null(*device) : nullptr)
    note_configured(site, nullptr, kernel, context, preference);
}

}  // namespace medusa
