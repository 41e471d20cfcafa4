#include "cli/plan/conditions.hpp"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "serialization/secrets.hpp"

namespace medusa::cli {
namespace {

config_record config_of(const std::vector<std::string>& words) {
  config_record config{.from_arguments = true};
  for (const std::string& word : words)
    config.entries.push_back({std::to_string(config.entries.size()), word});
  return config;
}

std::string value_of(const std::string& word) { return word.substr(word.find('=') + 1); }

void add_secrets(std::vector<std::string>& secrets, const config_record& config) {
  // A shorter value would turn up in files by chance, and a path is not itself a secret.
  constexpr std::size_t shortest = 8;
  const config_record hidden = without_secrets(config);
  for (std::size_t i = 0; i < config.entries.size(); ++i) {
    const std::string& whole = config.entries[i].value;
    const std::string value = config.from_arguments && whole.starts_with('-') ? value_of(whole) : whole;
    if (hidden.entries[i].value != whole && value.size() >= shortest && !value.starts_with('/'))
      secrets.push_back(value);
  }
}

// The first word that begins with a digit and has a dot. The line goes on with the module's build date.
std::string driver_release(const std::string& path) {
  std::ifstream version(path);
  for (std::string word; version >> word;) {
    if (word.find_first_of("0123456789") == 0 && word.find('.') != std::string::npos) return word;
  }
  return "";
}

}  // namespace

std::vector<std::string> argument_values(const std::vector<std::string>& command) {
  std::vector<std::string> values;
  for (std::size_t i = 1; i < command.size(); ++i) values.push_back(value_of(command[i]));
  return values;
}

std::vector<std::string> secrets_of(const std::vector<std::string>& command) {
  config_record variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string whole = *entry;
    variables.entries.push_back({whole.substr(0, whole.find('=')), value_of(whole)});
  }
  std::vector<std::string> secrets;
  add_secrets(secrets, config_of(command));
  add_secrets(secrets, variables);
  return secrets;
}

std::string installed_gpus(const std::string& driver_folder) {
  const std::string release = driver_release(driver_folder + "/version");
  if (release.empty()) return "no NVIDIA driver";
  std::set<std::string> models;
  std::error_code ignored;
  for (const auto& gpu : std::filesystem::directory_iterator(driver_folder + "/gpus", ignored)) {
    std::ifstream information(gpu.path() / "information");
    std::string label;
    std::string model;
    if (information >> label >> std::ws && label == "Model:" && std::getline(information, model))
      models.insert(model);
  }
  std::string text = "driver " + release;
  for (const std::string& model : models) text += ", " + model;
  return text;
}

}  // namespace medusa::cli
