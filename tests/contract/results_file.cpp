// Writes each test's outcome and observations to the JSON file that MEDUSA_CONTRACT_RESULTS names. The file
// is replaced before and after each test, so a crash or a hang loses nothing. Several runs on one machine add
// to the same file.

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

using nlohmann::json;

constexpr int format = 1;

// Only NVML tells the driver's own version, such as "580.126.09". Returns an empty string without NVML.
std::string driver_release() {
  void* nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  if (nvml == nullptr) return "";
  const auto start = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlInit_v2"));
  const auto ask = reinterpret_cast<int (*)(char*, unsigned)>(dlsym(nvml, "nvmlSystemGetDriverVersion"));
  char version[96] = {};
  return start() == 0 && ask(version, sizeof version) == 0 ? version : "";
}

json describe_machine() {
  char name[256] = {};
  int major = 0;
  int minor = 0;
  int devices = 0;
  int version = 0;
  OK(cuInit(0));
  OK(cuDeviceGetName(name, sizeof name, 0));
  OK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
  OK(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0));
  OK(cuDeviceGetCount(&devices));
  OK(cuDriverGetVersion(&version));
  return {{"emulated", on_emulator()},
          {"gpu", name},
          {"compute_capability", std::to_string(major) + "." + std::to_string(minor)},
          {"devices", devices},
          {"cuda_version", version},
          {"driver", driver_release()}};
}

// A question that a test asks several times gets all its answers, in their order.
void add_answer(json& answers, const observation& one) {
  json& answer = answers[one.question];
  answer = answer.is_null() ? one.value : answer.get<std::string>() + "; " + one.value;
}

class results_file : public ::testing::EmptyTestEventListener {
 public:
  explicit results_file(std::filesystem::path path) : path_(std::move(path)) {}

  void OnTestProgramStart(const ::testing::UnitTest&) override {
    or_exit([&] {
      const json machine = describe_machine();
      results_ = {{"format", format}, {"machine", machine}, {"tests", json::object()}};
      if (!std::filesystem::exists(path_) || std::filesystem::is_empty(path_)) return;
      results_ = json::parse(read_file(path_));
      if (results_.at("format") != format || results_.at("machine") != machine)
        throw std::runtime_error("it holds the results of another GPU or driver; name a new file");
    });
  }

  void OnTestStart(const ::testing::TestInfo& test) override { write(test, {{"outcome", "unfinished"}}); }

  void OnTestEnd(const ::testing::TestInfo& test) override {
    const ::testing::TestResult& result = *test.result();
    json entry = {{"outcome", result.Failed() ? "failed" : (result.Skipped() ? "skipped" : "passed")}};
    for (const observation& one : take_observations()) {
      if (one.kind == observation::quirk) {
        entry["quirks"][one.question] = one.value == "yes";
      } else {
        add_answer(entry[one.kind == observation::note ? "notes" : "observations"], one);
      }
    }
    write(test, entry);
  }

 private:
  void or_exit(const std::function<void()>& work) const {
    try {
      work();
    } catch (const std::exception& failure) {
      std::cerr << "cannot write the results to " << path_ << ": " << failure.what() << '\n';
      std::_Exit(2);
    }
  }

  void write(const ::testing::TestInfo& test, const json& entry) {
    or_exit([&] {
      results_["tests"][std::string(test.test_suite_name()) + "." + test.name()] = entry;
      const std::string partial = path_.string() + ".partial";
      write_file(partial, results_.dump(1) + "\n");
      std::filesystem::rename(partial, path_);
    });
  }

  std::filesystem::path path_;
  json results_;
};

// GoogleTest's own main function runs these programs, so the listener is added as the program loads.
[[maybe_unused]] const bool is_listening = [] {
  const char* path = std::getenv("MEDUSA_CONTRACT_RESULTS");
  if (path == nullptr || *path == '\0' || is_child()) return false;
  ::testing::UnitTest::GetInstance()->listeners().Append(new results_file(path));
  return true;
}();

}  // namespace
}  // namespace medusa::testing
