// Asks the driver for each name on the command line: by dlsym, and by both versions of cuGetProcAddress
// for every CUDA version and flag. A run of versions with one answer is printed once.
#include <cudaTypedefs.h>

#include <initializer_list>

#include "tests/interpose/programs/answer.hpp"

namespace {

template <typename Ask>
void ask_every_version(const char* route, const char* name, const Ask& ask) {
  for (const int flags : {CU_GET_PROC_ADDRESS_DEFAULT, CU_GET_PROC_ADDRESS_LEGACY_STREAM,
                          CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM}) {
    const void* last_function = nullptr;
    int last_status = -1;
    for (int version = 1000; version < 15000; version += version % 100 == 90 ? 910 : 10) {
      void* function = nullptr;
      const int status = ask(&function, version, flags);
      if (function == last_function && status == last_status) continue;
      char question[256];
      std::snprintf(question, sizeof question, "%s %s %d %d", route, name, version, flags);
      print_answer(stdout, question, status, function);
      last_function = function;
      last_status = status;
    }
  }
}

}  // namespace

int main(int count, char** names) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr) return std::fprintf(stderr, "%s\n", dlerror()), 1;
  using first_version = CUresult (*)(const char*, void**, int, cuuint64_t);
  const auto first = reinterpret_cast<first_version>(dlsym(driver, "cuGetProcAddress"));
  const auto second = reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(driver, "cuGetProcAddress_v2"));

  for (int index = 1; index < count; ++index) {
    const char* name = names[index];
    char question[256];
    std::snprintf(question, sizeof question, "dlsym %s", name);
    const void* found = dlsym(driver, name);
    print_answer(stdout, question, dlerror() != nullptr ? 1 : 0, found);

    ask_every_version("cuGetProcAddress", name, [&](void** function, int version, int flags) {
      return static_cast<int>(first(name, function, version, flags));
    });
    ask_every_version("cuGetProcAddress_v2", name, [&](void** function, int version, int flags) {
      auto reason = static_cast<CUdriverProcAddressQueryResult>(3);
      const int status = second(name, function, version, flags, &reason);
      return status * 10 + reason;
    });
  }
}
