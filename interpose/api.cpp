// The C API. Each function checks its arguments, calls the session, and lets no exception out.

#include <array>

#include "interpose/hooks/event_hooks.hpp"
#include "interpose/session/session.hpp"
#include "serialization/evidence.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

// It has no destructor, so that calls during the exit of a thread or of the process are safe.
constinit thread_local std::array<char, 1024> last_error{};

medusa_status failed(medusa_status status, const char* function, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, message);
  return status;
}

// `unchecked` is the status for a bad argument if the session does not reject those.
template <typename Work>
medusa_status guarded(const char* function, Work work, medusa_status unchecked = MEDUSA_OK) {
  const caller_state_guard guard;
  try {
    work(session::get());
    return MEDUSA_OK;
  } catch (const api_failure& failure) {
    const bool is_ignored =
        failure.status() == MEDUSA_INVALID_ARGUMENT && !session::get().rejects_bad_arguments();
    const medusa_status status = is_ignored ? unchecked : failure.status();
    return status == MEDUSA_OK ? status : failed(status, function, failure.what());
  } catch (const std::exception& failure) {
    return failed(MEDUSA_FAILED, function, failure.what());
  }
}

void require(bool holds, const char* otherwise) {
  if (!holds) throw api_failure(MEDUSA_INVALID_ARGUMENT, otherwise);
}

std::string name_from(const char* text, const char* what) {
  if (text == nullptr || *text == 0)
    throw api_failure(MEDUSA_INVALID_ARGUMENT,
                      fmt::format("the {} is {}", what, text == nullptr ? "null" : "empty"));
  return text;
}

range range_from(CUdeviceptr address, size_t bytes) {
  require(address != 0, "the address is null");
  require(bytes <= UINT64_MAX - address, "the size runs past the end of memory");
  return {address, bytes};
}

// For the calls that find something by its key. Without the library, those return MEDUSA_NOT_FOUND.
template <typename Handle>
medusa_status find_handle(const char* function, const char* key, Handle* result,
                          Handle (session::*getter)(const std::string&)) {
  if (result != nullptr) *result = nullptr;
  const auto find = [&](session& medusa) {
    const std::string name = name_from(key, "key");
    require(result != nullptr, "the pointer for the result is null");
    *result = (medusa.*getter)(name);
  };
  return guarded(function, find, MEDUSA_NOT_FOUND);
}

medusa_status find_bytes(const char* function, const char* key, const void** data, size_t* bytes,
                         std::string_view (session::*getter)(const std::string&)) {
  if (data != nullptr) *data = nullptr;
  if (bytes != nullptr) *bytes = 0;
  const auto find = [&](session& medusa) {
    const std::string name = name_from(key, "key");
    require(data != nullptr && bytes != nullptr, "a pointer for the result is null");
    const std::string_view found = (medusa.*getter)(name);
    *data = found.data();
    *bytes = found.size();
  };
  return guarded(function, find, MEDUSA_NOT_FOUND);
}

}  // namespace
}  // namespace medusa

using namespace medusa;  // NOLINT(google-build-using-namespace)

medusa_status medusa_set_config(const char* key, const char* value) {
  return guarded(__func__, [&](session& medusa) {
    require(value != nullptr, "the value is null");
    medusa.set_config(name_from(key, "key"), value);
  });
}

medusa_status medusa_name_buffer(const char* name, CUdeviceptr address, size_t bytes) {
  return guarded(__func__, [&](session& medusa) {
    medusa.name_buffer(name_from(name, "name"), range_from(address, bytes));
  });
}

medusa_status medusa_bind_event(const char* name, CUevent event) {
  return guarded(__func__, [&](session& medusa) {
    require(event != nullptr, "the event is null");
    medusa.bind_event(name_from(name, "name"), event);
  });
}

medusa_status medusa_set_ranks(int rank, int world_size, medusa_allgather_fn allgather, void* context) {
  return guarded(__func__, [&](session& medusa) {
    require(rank >= 0 && rank < world_size, "the rank is not between 0 and the world size");
    require(world_size == 1 || allgather != nullptr, "several ranks need an all-gather");
    medusa.set_ranks(
        {static_cast<std::uint32_t>(rank), static_cast<std::uint32_t>(world_size), allgather, context});
  });
}

medusa_status medusa_stage_begin(const char* name, int* restored) {
  const void* caller = __builtin_return_address(0);
  if (restored != nullptr) *restored = 0;
  return guarded(__func__, [&](session& medusa) {
    require(restored != nullptr, "the pointer for `restored` is null");
    *restored = medusa.begin_stage(name_from(name, "name"), caller) ? 1 : 0;
  });
}

medusa_status medusa_mark_scratch(CUdeviceptr address, size_t bytes) {
  return guarded(__func__, [&](session& medusa) { medusa.mark_scratch(range_from(address, bytes)); });
}

medusa_status medusa_put_graph(const char* key, CUgraph graph, unsigned long long instantiate_flags) {
  return guarded(__func__, [&](session& medusa) {
    require(graph != nullptr, "the graph is null");
    medusa.put_graph(name_from(key, "key"), graph, instantiate_flags);
  });
}

medusa_status medusa_put_value(const char* key, const void* data, size_t bytes) {
  return guarded(__func__, [&](session& medusa) {
    require(data != nullptr || bytes == 0, "the data is null");
    medusa.put_value(name_from(key, "key"), {static_cast<const char*>(data), bytes});
  });
}

medusa_status medusa_stage_end(int succeeded) {
  return guarded(__func__, [&](session& medusa) { medusa.end_stage(succeeded != 0); });
}

medusa_status medusa_get_graph(const char* key, CUgraphExec* exec) {
  return find_handle(__func__, key, exec, &session::get_graph);
}

medusa_status medusa_launch_graph(const char* key, CUstream stream) {
  return guarded(
      __func__, [&](session& medusa) { medusa.launch_graph(name_from(key, "key"), stream); },
      MEDUSA_NOT_FOUND);
}

medusa_status medusa_copy_graph(const char* key, CUgraph* graph) {
  return find_handle(__func__, key, graph, &session::copy_graph);
}

medusa_status medusa_get_value(const char* key, const void** data, size_t* bytes) {
  return find_bytes(__func__, key, data, bytes, &session::get_value);
}

medusa_status medusa_ready(void) {
  return guarded(__func__, [&](session& medusa) { medusa.ready(); });
}

const char* medusa_last_error(void) { return last_error.data(); }

medusa_status medusa_get_mode(medusa_mode* mode) {
  if (mode != nullptr) *mode = MEDUSA_MODE_NORMAL;
  return guarded(__func__, [&](session& medusa) {
    require(mode != nullptr, "the pointer for the result is null");
    *mode = medusa.start_mode();
  });
}

medusa_status medusa_get_outcome(medusa_outcome* outcome) {
  if (outcome != nullptr) *outcome = MEDUSA_OUTCOME_NONE;
  return guarded(__func__, [&](session& medusa) {
    require(outcome != nullptr, "the pointer for the result is null");
    *outcome = medusa.last_outcome();
  });
}

medusa_status medusa_unmark_scratch(CUdeviceptr address, size_t bytes) {
  return guarded(__func__, [&](session& medusa) { medusa.unmark_scratch(range_from(address, bytes)); });
}

medusa_status medusa_list_memory(medusa_memory_list which, const medusa_range** ranges, size_t* count) {
  if (ranges != nullptr) *ranges = nullptr;
  if (count != nullptr) *count = 0;
  return guarded(__func__, [&](session& medusa) {
    require(which == MEDUSA_MEMORY_USED || which == MEDUSA_MEMORY_ALLOCATED, "there is no such list");
    require(ranges != nullptr && count != nullptr, "a pointer for the result is null");
    const std::span<const medusa_range> listed = medusa.list_memory(which);
    *ranges = listed.data();
    *count = listed.size();
  });
}

medusa_status medusa_always_run(const char* reason) {
  return guarded(__func__, [&](session& medusa) { medusa.always_run(name_from(reason, "reason")); });
}

medusa_status medusa_put_condition(const char* key, const void* data, size_t bytes) {
  return guarded(__func__, [&](session& medusa) {
    require(data != nullptr || bytes == 0, "the data is null");
    medusa.put_condition(name_from(key, "key"), {static_cast<const char*>(data), bytes});
  });
}

medusa_status medusa_get_condition(const char* key, const void** data, size_t* bytes) {
  return find_bytes(__func__, key, data, bytes, &session::next_condition);
}

medusa_status medusa_fail_condition(const char* reason) {
  return guarded(__func__, [&](session& medusa) { medusa.fail_condition(name_from(reason, "reason")); });
}

medusa_status medusa_is_noise(const char* name, int* is_noise) {
  if (is_noise != nullptr) *is_noise = 0;
  return guarded(__func__, [&](session& medusa) {
    require(is_noise != nullptr, "the pointer for the result is null");
    *is_noise = medusa.is_noise(name_from(name, "name")) ? 1 : 0;
  });
}

medusa_status medusa_wait_in_event_queries(int enabled) {
  wait_in_event_queries(enabled != 0);
  return MEDUSA_OK;
}

medusa_status medusa_set_stage_time(unsigned long long microseconds) {
  return guarded(__func__, [&](session& medusa) { medusa.set_stage_time(microseconds); });
}

medusa_status medusa_begin_answers(int* wanted) {
  if (wanted != nullptr) *wanted = 0;
  return guarded(__func__, [&](session& medusa) {
    require(wanted != nullptr, "the pointer for the result is null");
    *wanted = medusa.begin_answers() ? 1 : 0;
  });
}

medusa_status medusa_put_answer(const char* key, medusa_answer_type type, const void* data, size_t bytes,
                                unsigned flags) {
  return guarded(__func__, [&](session& medusa) {
    constexpr std::array<std::size_t, 3> element_bytes{1, sizeof(float), sizeof(double)};
    const auto kind = static_cast<std::size_t>(type);
    require(kind < element_bytes.size(), "there is no such type of answer");
    require(bytes != 0, "the answer is empty");
    require(bytes <= limits::blob_bytes, "the answer is larger than 2 GiB");
    require(data != nullptr, "the data is null");
    require(bytes % element_bytes.at(kind) == 0, "the size is no multiple of that of a number");
    require((flags & ~unsigned{MEDUSA_ANSWER_EAGER}) == 0, "there is no such flag");
    medusa.put_answer({name_from(key, "key"), static_cast<answer_type>(type), flags == MEDUSA_ANSWER_EAGER},
                      {static_cast<const char*>(data), bytes});
  });
}

medusa_status medusa_mark_weights(CUdeviceptr address, size_t bytes) {
  return guarded(__func__, [&](session& medusa) { medusa.mark_weights(range_from(address, bytes)); });
}

medusa_status medusa_skip_replays(void) {
  return guarded(__func__, [&](session& medusa) { medusa.skip_replays(); });
}

medusa_status medusa_note_cache(const char* variable, int was_filled) {
  return guarded(__func__, [&](session& medusa) {
    const std::string name = variable != nullptr ? name_from(variable, "variable's name") : "";
    require(name.find('=') == std::string::npos, "the variable's name has an equals sign");
    medusa.note_cache(name, was_filled != 0);
  });
}
