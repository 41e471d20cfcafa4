#include "emulator/driver/settings.hpp"

#include <fcntl.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string_view>

#include "emulator/driver/errors.hpp"
#include "emulator/driver/quirks.hpp"

namespace medusa::emulator {
namespace {

std::optional<std::uint64_t> whole_number(std::string_view text, std::uint64_t least, std::uint64_t most) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < least || value > most) return std::nullopt;
  return value;
}

std::optional<std::uint64_t> byte_count(std::string_view text) {
  const std::size_t suffix = std::string_view("KMG").find(text.back());
  const std::size_t shift = suffix == std::string_view::npos ? 0 : 10 * (suffix + 1);
  if (shift != 0) text.remove_suffix(1);
  const auto count = whole_number(text, 1, (std::uint64_t{1} << 40) >> shift);
  return count ? std::optional(*count << shift) : std::nullopt;
}

std::optional<std::uint64_t> architecture(std::string_view text) {
  const std::size_t dot = text.find('.');
  if (dot == std::string_view::npos) return std::nullopt;
  const auto major = whole_number(text.substr(0, dot), 5, 99);
  const auto minor = whole_number(text.substr(dot + 1), 0, 9);
  return major && minor ? std::optional(*major * 10 + *minor) : std::nullopt;
}

std::optional<std::uint64_t> misbehaviour_named(std::string_view text) {
  if (text == "stale-argument") return static_cast<std::uint64_t>(misbehaviour::stale_argument);
  if (text == "dropped-node") return static_cast<std::uint64_t>(misbehaviour::dropped_node);
  if (text == "lost-node") return static_cast<std::uint64_t>(misbehaviour::lost_node);
  if (text == "no-memory") return static_cast<std::uint64_t>(misbehaviour::no_memory);
  if (text == "hidden-cluster") return static_cast<std::uint64_t>(misbehaviour::hidden_cluster);
  return std::nullopt;
}

// Reads the first part of a value such as "crash:cuGraphLaunch".
std::optional<std::uint64_t> breakage_named(std::string_view text) {
  if (text.ends_with(':')) return std::nullopt;
  if (text.starts_with("ignore:")) return static_cast<std::uint64_t>(breakage::ignore);
  if (text.starts_with("fail:")) return static_cast<std::uint64_t>(breakage::fail);
  if (text.starts_with("crash:")) return static_cast<std::uint64_t>(breakage::crash);
  if (text.starts_with("hang:")) return static_cast<std::uint64_t>(breakage::hang);
  return std::nullopt;
}

struct quirk_state {
  std::string_view name;
  bool is_on;
};

// Only `read_settings` changes these.
quirk_state quirks[] = {
#define QUIRK(identifier, name, by_default) {name, by_default},
#include "emulator/driver/quirks.def"
#undef QUIRK
};

// Applies a list such as "all,-first-edge-record". Returns its first unknown name, if it has one.
std::optional<std::string_view> choose_quirks(std::string_view list) {
  while (!list.empty()) {
    std::string_view name = list.substr(0, list.find(','));
    list.remove_prefix(std::min(list.size(), name.size() + 1));
    const bool turns_on = !name.starts_with('-');
    if (!turns_on) name.remove_prefix(1);
    const auto is_named = [&](const quirk_state& one) { return name == "all" || name == one.name; };
    if (std::ranges::none_of(quirks, is_named)) return name;
    for (quirk_state& one : quirks) {
      if (is_named(one)) one.is_on = turns_on;
    }
  }
  return std::nullopt;
}

const char* variable(const std::string& suffix) {
  const char* value = std::getenv(("MEDUSA_EMULATOR_" + suffix).c_str());
  return value != nullptr && *value != '\0' ? value : nullptr;
}

// Opening /dev/stderr anew would give a second file position, and lines would overwrite each other.
int open_log(const char* path) {
  if (std::string_view(path) == "/dev/stderr") return STDERR_FILENO;
  if (std::string_view(path) == "/dev/stdout") return STDOUT_FILENO;
  return open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
}

machine_settings read_settings() {
  machine_settings result;
  const auto read = [&]<class T>(const std::string& suffix, T& field, const char* expected, auto parse) {
    const char* text = variable(suffix);
    if (text == nullptr) return;
    if (const std::optional<std::uint64_t> value = parse(text)) {
      field = static_cast<T>(*value);
    } else {
      result.problem = "MEDUSA_EMULATOR_" + suffix + " is \"" + text + "\", and must be " + expected;
    }
  };
  const auto between = [](std::uint64_t least, std::uint64_t most) {
    return [=](std::string_view text) { return whole_number(text, least, most); };
  };
  bool no_virtual_memory = false;
  read("DEVICES", result.devices, "a number from 0 to 16", between(0, max_devices));
  read("MEMORY", result.memory, "a size up to 1024G, such as 512M", byte_count);
  read("COMPUTE_CAPABILITY", result.architecture, "a version such as 8.6", architecture);
  read("DRIVER_VERSION", result.driver_version, "a CUDA version such as 12080", between(11030, 99990));
  read("NO_VMM", no_virtual_memory, "0 or 1", between(0, 1));
  read("NVLINK", result.nvlink, "0 or 1", between(0, 1));
  read("UNTIDY", result.untidy, "0 or 1", between(0, 1));
  read("MISBEHAVE", result.misbehaves, "stale-argument, dropped-node, lost-node, no-memory or hidden-cluster",
       misbehaviour_named);
  read("BREAK", result.broken_how, "ignore, fail, crash or hang, a colon and a function", breakage_named);
  if (const char* text = variable("BREAK"); text != nullptr && breakage_named(text))
    result.broken_function = std::strchr(text, ':') + 1;
  read("FAIL_CALL", result.fail_call, "the number of a call", between(0, INT64_MAX));
  read("DEBUG", result.debug, "0 or 1", between(0, 1));
  result.virtual_memory = !no_virtual_memory;
  if (const char* name = variable("NAME")) result.name = name;
  if (const char* list = variable("QUIRKS")) {
    if (const auto unknown = choose_quirks(list))
      result.problem = "MEDUSA_EMULATOR_QUIRKS names \"" + std::string(*unknown) + "\", which is no quirk";
  }
  if (const char* path = variable("CALL_LOG")) {
    result.call_log = open_log(path);
    if (result.call_log < 0) {
      result.problem = std::string("cannot open MEDUSA_EMULATOR_CALL_LOG, ") + path + ": " + strerror(errno);
    }
  }
  return result;
}

}  // namespace

const machine_settings& settings() {
  static const auto* const instance = new machine_settings(read_settings());
  return *instance;
}

bool has(quirk which) {
  static_cast<void>(settings());
  return quirks[static_cast<std::size_t>(which)].is_on;
}

std::uint64_t random_number() {
  std::uint64_t value = 0;
  require(getentropy(&value, sizeof value) == 0, "getentropy failed", CUDA_ERROR_OPERATING_SYSTEM);
  return value;
}

}  // namespace medusa::emulator
