#include "runtime/declarations.hpp"

#include "serialization/secrets.hpp"
#include "support/file.hpp"

namespace medusa {

config_record declarations::effective_config() const {
  config_record record{.from_arguments = config.all().empty()};
  for (const auto& [key, value] : config.all()) record.entries.push_back({key, value});
  if (!record.from_arguments) return without_secrets(std::move(record));

  // The first argument is the program's path, which may move. The file in /proc/self is empty once the main
  // thread has ended.
  const std::string arguments = read_whole_file("/proc/thread-self/cmdline");
  for (std::size_t end = arguments.find('\0'); end != std::string::npos && end + 1 < arguments.size();) {
    const std::size_t start = end + 1;
    end = arguments.find('\0', start);
    record.entries.push_back(
        {std::to_string(record.entries.size() + 1), arguments.substr(start, end - start)});
  }
  return without_secrets(std::move(record));
}

}  // namespace medusa
