#include <dlfcn.h>

#include <algorithm>

#include "cli/commands.hpp"
#include "cli/installation.hpp"
#include "cli/output.hpp"
#include "runtime/diagnosis.hpp"
#include "support/error.hpp"

namespace medusa::cli {
namespace {

finding find_library() {
  try {
    return {"library", true, library_path()};
  } catch (const error& problem) {
    return {"library", false, problem.what()};
  }
}

// Loads the emulator by its path. The diagnosis then gets it when it asks the loader for libcuda.so.1.
void load_emulator() {
  const std::string path = emulator_folder_for_loader() + "/libcuda.so.1";
  if (dlopen(path.c_str(), RTLD_NOW) == nullptr) fail("cannot load the emulator: {}", dlerror());
}

}  // namespace

int doctor(const options& chosen) {
  if (chosen.emulate) load_emulator();
  std::vector<finding> findings = diagnose();
  if (!chosen.emulate && !findings.front().good)
    findings.front().detail += ". With --emulate, Medusa can be tried without a GPU";
  findings.insert(findings.begin(), find_library());
  for (const finding& each : findings) {
    print_line(fmt::format("{:<6} {:<15} {}", each.good ? "ok" : "FAILED", each.subject, each.detail));
  }
  return std::ranges::all_of(findings, &finding::good) ? 0 : failure_status;
}

}  // namespace medusa::cli
