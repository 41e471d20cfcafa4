// Uses the dynamic loader and no CUDA, and prints what it sees. Its argument is plugin.cpp's library.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <thread>
#include <tuple>

#include "tests/interpose/programs/answer.hpp"

namespace {

// An error starts with the file on whose behalf the loader searched.
enum class error_text { whole, without_file };

void show(const char* question, const void* found, error_text shown = error_text::whole) {
  const int error_number = errno;
  const char* error = dlerror();
  if (error != nullptr && shown == error_text::without_file) error = std::strchr(error, ':');
  std::printf("%s: %s, errno %d, dlerror %s", question, owner_of(found), error_number,
              error != nullptr ? error : "none");
  std::printf(", then %s\n", dlerror() != nullptr ? "another" : "none");
  errno = EDOM;
}

void look_up_from_the_program(void* plugin) {
  void* libc = dlopen("libc.so.6", RTLD_NOW);
  errno = EDOM;
  show("first lookup", dlsym(libc, "puts"));
  show("default", dlsym(RTLD_DEFAULT, "puts"));
  show("next", dlsym(RTLD_NEXT, "puts"));
  show("absent by default", dlsym(RTLD_DEFAULT, "absent"));
  show("absent next", dlsym(RTLD_NEXT, "absent"));
  show("absent in a library", dlsym(libc, "absent"));
  show("empty name", dlsym(libc, ""));
  show("a local library's symbol by default", dlsym(RTLD_DEFAULT, "plugin_only"));
  show("a hook's name in another library", dlsym(libc, "cuMemAlloc_v2"));
  show("another library's function with a hook's name", dlsym(plugin, "cuMemFree_v2"));
  show("the start of a hook's name", dlsym(plugin, "cuMemFree_v"));
  show("an NCCL name in another library", dlsym(libc, "ncclAllReduce"));
  // These searches would meet Medusa's export, so Medusa makes them itself, from behind it.
  show("a hook's name by default", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"), error_text::without_file);
  show("a hook's name next", dlsym(RTLD_NEXT, "cuMemAlloc_v2"), error_text::without_file);
  show("a hook's name in the program", dlsym(dlopen(nullptr, RTLD_NOW), "cuMemAlloc_v2"),
       error_text::without_file);
  show("an NCCL name by default", dlsym(RTLD_DEFAULT, "ncclAllReduce"), error_text::without_file);
  std::ignore = dlsym(libc, "absent");
  show("success after an unread error", dlsym(libc, "puts"));
}

void look_up_from_the_plugin(void* plugin) {
  const auto look_up =
      reinterpret_cast<void (*)(void*, const char*, void**)>(dlsym(plugin, "plugin_looks_up"));
  void* found = nullptr;
  look_up(RTLD_DEFAULT, "plugin_only", &found);
  show("the plugin's own symbol by default", found);
  look_up(RTLD_NEXT, "plugin_only", &found);
  show("the plugin's own symbol next", found);
  look_up(RTLD_NEXT, "puts", &found);
  show("next from the plugin", found);
}

// A child hangs if it needs a lock that the other thread held at the fork.
void fork_during_lookups(void* plugin) {
  std::atomic<bool> done = false;
  std::thread other([&] {
    while (!done) {
      std::ignore = dlsym(plugin, "plugin_only");
      std::ignore = dlsym(plugin, "cuMemAlloc_v2");
    }
  });
  int good = 0;
  for (int round = 0; round < 50; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(10);
      _exit(dlsym(plugin, "cuMemFree_v2") != nullptr ? 0 : 1);
    }
    int status = 1;
    waitpid(child, &status, 0);
    if (status != 0) break;
    ++good;
  }
  done = true;
  other.join();
  std::printf("%d children found their symbol\n", good);
}

}  // namespace

int main(int count, char** arguments) {
  std::printf("error at start: %s\n", dlerror() != nullptr ? "one" : "none");
  void* plugin = count == 2 ? dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL) : nullptr;
  if (plugin == nullptr) return 2;
  look_up_from_the_program(plugin);
  look_up_from_the_plugin(plugin);
  fork_during_lookups(plugin);
  std::printf("getppid %s\n", getppid() > 0 ? "works" : "fails");
  std::printf("the driver is %s\n", dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) ? "loaded" : "not loaded");
}
