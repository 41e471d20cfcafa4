#include "emulator/driver/calls.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/device.hpp"
#include "emulator/driver/fork.hpp"
#include "emulator/driver/module.hpp"
#include "emulator/driver/objects.hpp"
#include "emulator/driver/quirks.hpp"

#pragma GCC visibility push(default)
#include <medusa/emulator.h>
#pragma GCC visibility pop

namespace medusa::emulator {
namespace {

enum class driver_state { fresh, ready, forked };
std::atomic<driver_state> state = driver_state::fresh;

std::atomic<std::uint64_t> total_calls = 0;
std::atomic<std::uint64_t> failing_call = 0;
std::atomic<int> injected_status = CUDA_ERROR_UNKNOWN;
std::atomic<bool> failure_happened = false;

void log_call(const char* name) {
  const std::string line = fmt::format("{} {}\n", getpid(), name);
  [[maybe_unused]] const ssize_t written = write(settings().call_log, line.data(), line.size());
}

void inject_failure(const char* name, std::uint64_t number) {
  if (number == settings().fail_call) {
    failure_happened = true;
    fail_aloud(CUDA_ERROR_UNKNOWN,
               fmt::format("call {}, {}, fails as MEDUSA_EMULATOR_FAIL_CALL asks", number, name));
  }
  if (number == failing_call) {
    failure_happened = true;
    fail(static_cast<CUresult>(injected_status.load()), "medusa_emulator_fail_call asked for it");
  }
}

// Does what MEDUSA_EMULATOR_BREAK asks for. It returns only if the call is to succeed without any effect.
void break_call() {
  switch (settings().broken_how) {
    case breakage::ignore: return;
    case breakage::fail: fail(CUDA_ERROR_UNKNOWN, "MEDUSA_EMULATOR_BREAK asked for it");
    case breakage::crash: std::abort();
    case breakage::hang:
      for (;;) pause();
  }
}

void check_broken_function() {
  const std::string& name = settings().broken_function;
  if (!name.empty() && std::ranges::count(entry_points(), name, &entry_point::name) == 0) {
    fail_aloud(CUDA_ERROR_INVALID_VALUE,
               fmt::format("MEDUSA_EMULATOR_BREAK names \"{}\", which is no function of the emulator", name));
  }
}

void run_locked(call_kind kind, void (*body)(const void*), const void* arguments) {
  require(state != driver_state::forked, "a forked child cannot use CUDA", CUDA_ERROR_NOT_INITIALIZED);
  require(state == driver_state::ready, "cuInit has not been called", CUDA_ERROR_NOT_INITIALIZED);
  require(!on_driver_thread(), "a callback cannot call CUDA", CUDA_ERROR_NOT_PERMITTED);
  const driver_lock lock;
  this_thread().per_thread_call = kind == call_kind::per_thread;
  body(arguments);
}

// The newest variant that `version` knows. If per-thread variants are asked for and the name has
// any, only they count.
const entry_point* choose_variant(std::string_view name, int version, bool per_thread, bool& name_exists) {
  const entry_point* best[2] = {};
  bool has_per_thread = false;
  for (const entry_point& entry : entry_points()) {
    if (name != entry.name) continue;
    name_exists = true;
    has_per_thread |= entry.kind == call_kind::per_thread;
    const entry_point*& rival = best[entry.kind == call_kind::per_thread ? 1 : 0];
    if (entry.version <= version && (rival == nullptr || entry.version > rival->version)) rival = &entry;
  }
  return best[per_thread && has_per_thread ? 1 : 0];
}

std::uint64_t count_live(std::string_view kind) {
  static constexpr std::pair<std::string_view, object_kind> kinds[] = {
      {"handles", object_kind::memory_handle},
      {"modules", object_kind::module},
      {"libraries", object_kind::library},
      {"streams", object_kind::stream},
      {"events", object_kind::event},
      {"graphs", object_kind::graph},
      {"execs", object_kind::exec}};
  for (const auto& entry : kinds) {
    if (entry.first != kind) continue;
    return objects_where([&](object& live) { return live.kind == entry.second && !live.implicit; }).size();
  }
  if (kind == "bytes") {
    std::uint64_t bytes = 0;
    for (int device = 0; device < max_devices; ++device) bytes += memory_charge::used(device);
    return bytes;
  }
  if (kind == "reservations") return addresses().reservations.size();
  if (kind == "mappings") return addresses().count({memory_kind::mapped, memory_kind::imported});
  if (kind == "host_registrations") return addresses().count({memory_kind::registered});
  if (kind == "allocations") {
    return addresses().count(
        {memory_kind::device, memory_kind::pooled, memory_kind::managed, memory_kind::pinned});
  }
  report(fmt::format("medusa_emulator_live_count does not know \"{}\"", kind));
  return UINT64_MAX;
}

}  // namespace

CUresult dispatch(const char* name, call_kind kind, std::atomic<std::uint64_t>& calls,
                  void (*body)(const void*), const void* arguments) {
  try {
    calls.fetch_add(1, std::memory_order_relaxed);
    if (settings().call_log >= 0) log_call(name);
    inject_failure(name, total_calls.fetch_add(1, std::memory_order_relaxed) + 1);
    if (!settings().broken_function.empty() && settings().broken_function == name) {
      break_call();
    } else if (kind == call_kind::early) {
      body(arguments);
    } else {
      run_locked(kind, body, arguments);
    }
    return CUDA_SUCCESS;
  } catch (const failure& error) {
    if (settings().debug && error.status() != CUDA_ERROR_NOT_READY) {
      const char* status = status_name(error.status());
      report(fmt::format("{} returns {}: {}", name, status != nullptr ? status : "an error", error.what()));
    }
    return error.status();
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    report(fmt::format("{} failed: {}", name, error.what()));
    return CUDA_ERROR_UNKNOWN;
  }
}

namespace api {

void init(unsigned flags) {
  require(flags == 0, "the flags must be 0");
  require(state != driver_state::forked, "a forked child cannot use CUDA", CUDA_ERROR_NOT_INITIALIZED);
  if (!settings().problem.empty()) fail_aloud(CUDA_ERROR_INVALID_VALUE, settings().problem);
  check_broken_function();
  const driver_lock lock;
  if (state == driver_state::ready) return;
  find_devices();
  addresses().reserve_own_region();
  pthread_atfork(nullptr, has(quirk::fork_detaches_pages) ? detach_private_pages : nullptr,
                 [] { state = driver_state::forked; });
  state = driver_state::ready;
}

void driver_get_version(int* version) { given(version) = settings().driver_version; }

void get_proc_address(const char* name, void** address, int version, cuuint64_t flags,
                      CUdriverProcAddressQueryResult* outcome) {
  require(name != nullptr && address != nullptr, "a required pointer is null");
  require(flags < 2 * CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, "unknown flags");
  require(version <= settings().driver_version, "the version is newer than the driver");
  bool name_exists = false;
  const entry_point* entry = choose_variant(
      name, version, (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0, name_exists);
  *address = entry != nullptr ? entry->address : nullptr;
  if (entry != nullptr) return set_if_given(outcome, CU_GET_PROC_ADDRESS_SUCCESS);
  set_if_given(outcome, name_exists ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT
                                    : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
  if (settings().debug) report(fmt::format("no entry point \"{}\" at version {}", name, version));
}

void get_proc_address_v1(const char* name, void** address, int version, cuuint64_t flags) {
  get_proc_address(name, address, version, flags, nullptr);
  require(*address != nullptr, "no such entry point", CUDA_ERROR_NOT_FOUND);
}

void get_export_table(const void** table, const CUuuid* /*id*/) {
  given(table) = nullptr;
  not_emulated("cuGetExportTable, through which NVIDIA's own libraries reach private functions");
}

}  // namespace api
}  // namespace medusa::emulator

namespace emulator = medusa::emulator;

unsigned long long medusa_emulator_call_count(const char* function) {
  const std::string_view name = function != nullptr ? function : "";
  if (name == "*") return emulator::total_calls;
  std::uint64_t count = 0;
  bool known = false;
  for (const emulator::entry_point& entry : emulator::entry_points()) {
    if (name != entry.name) continue;
    known = true;
    count += *entry.calls;
  }
  // Not zero, or a misspelt name would pass every check that a call was never made.
  if (!known) emulator::report(fmt::format("medusa_emulator_call_count does not know \"{}\"", name));
  return known ? count : UINT64_MAX;
}

int medusa_emulator_fail_call(unsigned long long nth, int error) {
  emulator::injected_status = error;
  emulator::failing_call = nth == 0 ? 0 : emulator::total_calls + nth;
  return emulator::failure_happened.exchange(false) ? 1 : 0;
}

unsigned long long medusa_emulator_live_count(const char* kind) {
  if (emulator::state == emulator::driver_state::forked) return 0;
  const emulator::driver_lock lock;
  return emulator::count_live(kind != nullptr ? kind : "");
}

unsigned long long medusa_emulator_used_bytes(int index) {
  if (emulator::state != emulator::driver_state::ready) return 0;
  const CUdevice device = emulator::visible_device(index);
  return device < 0 ? 0 : emulator::memory_charge::used(device);
}

int medusa_emulator_cache_config(void* function_or_kernel) {
  const emulator::driver_lock lock;
  if (const auto found =
          emulator::find_if_live<emulator::function>(static_cast<CUfunction>(function_or_kernel)))
    return found->settings.cache_config;
  const auto found = emulator::find_if_live<emulator::kernel>(static_cast<CUkernel>(function_or_kernel));
  return found ? static_cast<int>(found->settings[0].cache_config) : -1;
}
