// Another interposer. It calls itself for ever if RTLD_NEXT is taken from the wrong library.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>

extern "C" __attribute__((visibility("default"))) pid_t getppid() {
  const auto next = reinterpret_cast<pid_t (*)()>(dlsym(RTLD_NEXT, "getppid"));
  std::puts(next == &getppid ? "the wrapper found itself" : "the wrapper found the next getppid");
  return next == &getppid ? -1 : next();
}
