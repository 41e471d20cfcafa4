#include "interpose/hook_table.hpp"

#include <array>
#include <cstring>

#include "interpose/hooks/allocation_hooks.hpp"
#include "interpose/hooks/context_hooks.hpp"
#include "interpose/hooks/driver_memory_hooks.hpp"
#include "interpose/hooks/event_hooks.hpp"
#include "interpose/hooks/graph_hooks.hpp"
#include "interpose/hooks/module_hooks.hpp"
#include "interpose/hooks/multicast_hooks.hpp"
#include "interpose/hooks/nccl_hooks.hpp"
#include "interpose/hooks/peer_hooks.hpp"
#include "interpose/hooks/pointer_hooks.hpp"
#include "interpose/hooks/transfer_hooks.hpp"
#include "interpose/hooks/virtual_memory_hooks.hpp"
#include "interpose/session/mode.hpp"
#include "support/text.hpp"
#include "support/thread.hpp"

// Each exported symbol jumps to a C++ function of the row's type. A jump leaves no stack frame, so that
// function sees the program's return address. Assembly is needed because cuda.h renames the versions of a
// function, and declares only the newest.
#define MEDUSA_HOOK(symbol, type, when, handler)                                  \
  extern "C" __attribute__((visibility("hidden"))) void medusa_export_##symbol(); \
  asm(".pushsection .text\n"                                                      \
      ".globl " #symbol ", medusa_export_" #symbol                                \
      "\n"                                                                        \
      ".hidden medusa_export_" #symbol                                            \
      "\n"                                                                        \
      ".type " #symbol                                                            \
      ", @function\n"                                                             \
      ".p2align 4\n" #symbol ": medusa_export_" #symbol                           \
      ":\n"                                                                       \
      "endbr64\n"                                                                 \
      "jmp *medusa_entry_" #symbol                                                \
      "(%rip)\n"                                                                  \
      ".size " #symbol ", . - " #symbol                                           \
      "\n"                                                                        \
      ".popsection");
#include "interpose/hooks.def"
#undef MEDUSA_HOOK

namespace medusa {
namespace {

enum row : std::size_t {
#define MEDUSA_HOOK(symbol, type, when, handler) row_##symbol,
#include "interpose/hooks.def"
#undef MEDUSA_HOOK
  row_count
};

constexpr api_provider owner_of(std::string_view symbol) {
  return symbol.starts_with("nccl") ? api_provider::nccl : api_provider::driver;
}

constinit std::array<hook, row_count> hooks{{
#define MEDUSA_HOOK(symbol, type, when, handler) \
  {{owner_of(#symbol), #symbol}, hooked::when, medusa_export_##symbol},
#include "interpose/hooks.def"
#undef MEDUSA_HOOK
}};

template <typename Function, typename... Rest>
CUresult on_lookup(const original<Function>& real, const char* name, void** function, Rest... rest) {
  const CUresult status = real.call(name, function, rest...);
  if (status == CUDA_SUCCESS && function != nullptr) *function = substitute(*function);
  return status;
}

// The status that the program gets for the exception that is being handled.
CUresult status_of_exception(const char* call, CUresult) {
  try {
    throw;
  } catch (const driver_error& failure) {
    return failure.status();
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const std::exception& failure) {
    log_line(fmt::format("{} fails: {}", call, failure.what()));
    return CUDA_ERROR_OPERATING_SYSTEM;
  }
}

ncclResult_t status_of_exception(const char* call, ncclResult_t) {
  status_of_exception(call, CUDA_SUCCESS);
  return ncclSystemError;
}

constexpr CUresult status_when_absent(CUresult) { return CUDA_ERROR_NOT_FOUND; }
constexpr ncclResult_t status_when_absent(ncclResult_t) { return ncclSystemError; }

template <typename Row, typename Function>
struct entry;

template <typename Row, typename Status, typename... Parameters>
struct entry<Row, Status (*)(Parameters...)> {
  using function = Status (*)(Parameters...);

  static Status call(Parameters... arguments) {
    hook& own = hooks[Row::number];
    const void* caller = __builtin_return_address(0);
    const auto real = reinterpret_cast<function>(own.real.address());
    if (real == nullptr) {
      const auto elsewhere = reinterpret_cast<function>(find_symbol_for(caller, own.real.name()));
      return elsewhere != nullptr ? elsewhere(arguments...) : status_when_absent(Status{});
    }
    if (!own.is_active()) return real(arguments...);
    const caller_state_guard guard;
    try {
      return Row::handle(original<function>{{own.real.name(), caller, Row::has_thread_stream}, real},
                         arguments...);
    } catch (const std::exception&) {
      return status_of_exception(own.real.name(), Status{});
    }
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define MEDUSA_HOOK(symbol, type, when, handler)                             \
  struct hook_##symbol {                                                     \
    static constexpr row number = row_##symbol;                              \
    static constexpr bool has_thread_stream =                                \
        std::string_view(#symbol).find("_pt") != std::string_view::npos;     \
    template <typename... Arguments>                                         \
    static auto handle(const original<type>& real, Arguments... arguments) { \
      return handler(real, arguments...);                                    \
    }                                                                        \
  };
#include "interpose/hooks.def"
#undef MEDUSA_HOOK

}  // namespace

#define MEDUSA_HOOK(symbol, type, when, handler)                                            \
  extern "C" __attribute__((used, visibility("hidden"))) const type medusa_entry_##symbol = \
      &entry<hook_##symbol, type>::call;
#include "interpose/hooks.def"
#undef MEDUSA_HOOK
// NOLINTEND(bugprone-macro-parentheses)

bool hook::is_active() const noexcept {
  const mode now = current_mode();
  if (now != mode::restore) return now == mode::record;
  return when == hooked::always || (when == hooked::capturing && is_capture_start());
}

hook* hook_named(const char* symbol) noexcept {
  for (hook& one : hooks) {
    if (std::strcmp(one.real.name(), symbol) == 0) return &one;
  }
  return nullptr;
}

void* substitute(void* function) noexcept {
  for (hook& one : hooks) {
    if (function == nullptr || one.real.owner() != api_provider::driver || !one.is_active()) continue;
    if (one.real.address() == function) return reinterpret_cast<void*>(one.exported);
  }
  return function;
}

}  // namespace medusa
