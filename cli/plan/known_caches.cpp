#include "cli/plan/known_caches.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>

#include "cli/environment.hpp"
#include "support/settings.hpp"

namespace medusa::cli {
namespace {

std::string either(const std::string& first, const std::string& second) {
  return first.empty() ? second : first;
}

std::string under(const std::string& folder, const std::string& rest) {
  return folder.empty() ? "" : folder + '/' + rest;
}

class surroundings {
 public:
  explicit surroundings(const variable_map& changes) : changes_(changes) {}

  [[nodiscard]] std::string value(const char* name) const {
    const auto changed = changes_.find(name);
    return changed != changes_.end() ? changed->second : settings::text(name);
  }

  [[nodiscard]] std::string home() const {
    const passwd* entry = value("HOME").empty() ? getpwuid(getuid()) : nullptr;
    return entry != nullptr ? entry->pw_dir : value("HOME");
  }

  [[nodiscard]] std::string folder(const char* name, const std::string& otherwise) const {
    const std::string given = value(name);
    if (given.starts_with("~/")) return under(home(), given.substr(2));
    return given.empty() ? otherwise : absolute_path(given);
  }

  // As Python's getpass and tempfile choose them.
  [[nodiscard]] std::string inductor_folder() const {
    std::string user;
    for (const char* name : {"LOGNAME", "USER", "LNAME", "USERNAME"}) user = either(user, value(name));
    const passwd* entry = user.empty() ? getpwuid(getuid()) : nullptr;
    user = either(user, entry != nullptr ? entry->pw_name : "uid_" + std::to_string(getuid()));
    std::ranges::replace(user, '/', '_');
    return under(folder("TMPDIR", folder("TEMP", folder("TMP", "/tmp"))), "torchinductor_" + user);
  }

 private:
  const variable_map& changes_;
};

}  // namespace

std::vector<known_cache> known_caches(const variable_map& changes) {
  const surroundings here(changes);
  const std::string home = here.home();
  const std::string caches = here.folder("XDG_CACHE_HOME", under(home, ".cache"));
  const auto row = [&](const char* name, const char* variable, const std::string& usual,
                       const char* early_files = "") {
    return known_cache{name, here.folder(variable, usual), variable, early_files};
  };
  // Triton builds this helper library while SGLang is being imported.
  const char* const triton_helper = "*/cuda_utils*.so";
  known_cache triton = row("triton", "TRITON_CACHE_DIR",
                           under(here.folder("TRITON_HOME", home), ".triton/cache"), triton_helper);
  // While TRITON_CACHE_DIR is not set, engines put Triton's files into their own caches. That must not
  // change.
  if (here.value("TRITON_CACHE_DIR").empty()) triton.variable = "TRITON_HOME";
  return {triton,
          row("inductor", "TORCHINDUCTOR_CACHE_DIR", here.inductor_folder()),
          row("cuda", "CUDA_CACHE_PATH", under(home, ".nv/ComputeCache")),
          row("pytorch", "PYTORCH_KERNEL_CACHE_PATH", under(caches, "torch/kernels")),
          row("cupy", "CUPY_CACHE_DIR", under(home, ".cupy/kernel_cache")),
          row("deep-gemm", "DG_JIT_CACHE_DIR", under(home, ".deep_gemm")),
          // Its build files name their outputs by absolute path.
          {.name = "flashinfer",
           .folder = under(here.folder("FLASHINFER_WORKSPACE_BASE", home), ".cache/flashinfer"),
           .variable = "FLASHINFER_WORKSPACE_BASE",
           .can_move = false},
          row("vllm", "VLLM_CACHE_ROOT", under(caches, "vllm"), "modelinfos/*"),
          row("sglang", "SGLANG_CACHE_DIR", under(home, ".cache/sglang"), triton_helper)};
}

}  // namespace medusa::cli
