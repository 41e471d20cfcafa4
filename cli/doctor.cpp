#include "cli/doctor.hpp"

#include <dlfcn.h>

#include "cli/commands.hpp"
#include "cli/installation.hpp"
#include "cli/output.hpp"
#include "support/error.hpp"

namespace medusa::cli {
namespace {

constexpr std::string_view good_label = "ok     ";
constexpr std::string_view bad_label = "FAILED ";
constexpr std::size_t subject_width = 16;

medusa::finding find_library() {
  try {
    return {"library", true, library_path()};
  } catch (const error& problem) {
    return {"library", false, problem.what()};
  }
}

}  // namespace

void load_emulator() {
  const std::string path = emulator_folder_for_loader() + "/libcuda.so.1";
  if (dlopen(path.c_str(), RTLD_NOW) == nullptr) fail("cannot load the emulator: {}", dlerror());
}

std::optional<medusa::finding> parse_doctor_line(const std::string& line) {
  const bool good = line.starts_with(good_label);
  if ((!good && !line.starts_with(bad_label)) || line.size() < good_label.size() + subject_width)
    return std::nullopt;
  const std::string subject = line.substr(good_label.size(), subject_width);
  return medusa::finding{subject.substr(0, subject.find_last_not_of(' ') + 1), good,
                         line.substr(good_label.size() + subject_width)};
}

int doctor(const options& chosen) {
  if (chosen.self_test) return run_self_test(chosen);
  if (chosen.emulate) load_emulator();
  bool all_good = true;
  const auto report = [&](const medusa::finding& found) {
    const bool suggests_emulator = !chosen.emulate && !found.good && found.subject == "driver";
    print_line(fmt::format("{}{:<{}}{}{}", found.good ? good_label : bad_label, found.subject, subject_width,
                           found.detail,
                           suggests_emulator ? ". With --emulate, Medusa can be tried without a GPU" : ""));
    all_good &= found.good;
  };
  report(find_library());
  diagnose(report);
  return all_good ? 0 : failure_status;
}

}  // namespace medusa::cli
