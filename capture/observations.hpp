// What only the calls that made them can tell about handles and addresses. Safe on several threads.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "runtime/process.hpp"

namespace medusa {

// The stage cannot be saved, so it will run at every start. The message completes "it always runs: ".
class unsaveable : public error {
 public:
  using error::error;
};

// Something that a library gave out: its module in a context, or the function of one of its kernels.
struct library_part {
  CUlibrary library = nullptr;
  CUcontext context = nullptr;
};

struct known_global {
  module_pointer module;
  std::uint32_t device = 0;
  global_variable variable;
};

struct created_event {
  std::uint32_t scope = 0;
  std::uint32_t flags = 0;
  CUcontext context = nullptr;
};

class observations {
 public:
  explicit observations(process_state& process) : process_(process) {}

  void note_library_part(void* handle, const library_part& part);
  void note_global(void* module_or_library, const global_variable& variable);
  void note_event(CUevent event, const created_event& created);
  // The module is about to be unloaded, and another's globals may take the place of its own.
  void forget_globals(void* module_or_library);
  // Learns all of a module's globals from its image, since a kernel can pass their addresses on.
  void search_for_globals(const module_pointer& module, std::uint32_t device);

  [[nodiscard]] std::optional<library_part> library_of(void* handle) const;
  [[nodiscard]] module_pointer module_of(void* module_or_library) const;
  // The global that holds this address, or ends at it.
  [[nodiscard]] std::optional<known_global> global_at(std::uint64_t address) const;
  [[nodiscard]] std::optional<created_event> event(CUevent handle) const;

 private:
  process_state& process_;
  mutable std::mutex mutex_;
  std::map<void*, library_part> parts_;
  std::map<std::uint64_t, known_global> globals_;
  std::map<CUevent, created_event> events_;
  std::set<std::pair<module_pointer, std::uint32_t>> searched_;
};

}  // namespace medusa
