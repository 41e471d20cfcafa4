// Preloaded before Medusa, this writes to LOOKUP_LOG what each lookup of a driver function returns.
#include <cudaTypedefs.h>

#include <cstdlib>
#include <string_view>

#include "tests/interpose/programs/answer.hpp"

namespace {

using dlsym_function = void* (*)(void*, const char*);

CUresult (*first_version)(const char*, void**, int, cuuint64_t);
PFN_cuGetProcAddress_v12000 second_version;

void* watch(const char* question, int status, void* function);

CUresult watch_query(const char* name, void** function, int version, cuuint64_t flags, CUresult status) {
  char question[256];
  std::snprintf(question, sizeof question, "cuGetProcAddress %s %d %d", name, version,
                static_cast<int>(flags));
  if (status == CUDA_SUCCESS) {
    *function = watch(question, status, *function);
  } else {
    watch(question, status, nullptr);
  }
  return status;
}

CUresult watched_first_version(const char* name, void** function, int version, cuuint64_t flags) {
  return watch_query(name, function, version, flags, first_version(name, function, version, flags));
}

CUresult watched_second_version(const char* name, void** function, int version, cuuint64_t flags,
                                CUdriverProcAddressQueryResult* reason) {
  return watch_query(name, function, version, flags, second_version(name, function, version, flags, reason));
}

// Returns what the program gets: the function, or a stand-in that watches its lookups too.
void* watch(const char* question, int status, void* function) {
  static std::FILE* const log = std::fopen(std::getenv("LOOKUP_LOG"), "we");
  if (log == nullptr) std::abort();
  print_answer(log, question, status, function);

  Dl_info found{};
  if (dladdr(function, &found) == 0 || found.dli_sname == nullptr) return function;
  if (std::string_view(found.dli_sname) == "cuGetProcAddress") {
    first_version = reinterpret_cast<decltype(first_version)>(function);
    return reinterpret_cast<void*>(&watched_first_version);
  }
  if (std::string_view(found.dli_sname) == "cuGetProcAddress_v2") {
    second_version = reinterpret_cast<decltype(second_version)>(function);
    return reinterpret_cast<void*>(&watched_second_version);
  }
  return function;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void* dlsym(void* handle, const char* name) {
  static const auto of_libc = reinterpret_cast<dlsym_function>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  static const auto next = reinterpret_cast<dlsym_function>(of_libc(RTLD_NEXT, "dlsym"));
  void* const function = next(handle, name);
  const std::string_view caller = owner_of(__builtin_return_address(0));
  if (!std::string_view(name).starts_with("cu") || caller.starts_with("libmedusa")) return function;
  char question[256];
  std::snprintf(question, sizeof question, "dlsym %s", name);
  return watch(question, 0, function);
}
