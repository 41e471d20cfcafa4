// A small C++17 wrapper over medusa.h.
#pragma once

#include <medusa/medusa.h>

#include <cstring>
#include <exception>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace medusa {

// A call was misused, or the driver refused it. A miss is never an exception: the stage is just not restored.
class api_error : public std::runtime_error {
 public:
  api_error() : std::runtime_error(medusa_last_error()) {}
};

inline void throw_on_error(medusa_status status) {
  if (status != MEDUSA_OK) throw api_error();
}

// A stage that ends with its scope. Leaving the scope by an exception discards it.
class stage {
 public:
  explicit stage(const std::string& name) { throw_on_error(medusa_stage_begin(name.c_str(), &restored_)); }
  ~stage() { medusa_stage_end(std::uncaught_exceptions() == exceptions_ ? 1 : 0); }
  stage(const stage&) = delete;
  stage& operator=(const stage&) = delete;

  [[nodiscard]] bool restored() const { return restored_ != 0; }

  void put_graph(const std::string& key, CUgraph graph, unsigned long long instantiate_flags = 0) const {
    throw_on_error(medusa_put_graph(key.c_str(), graph, instantiate_flags));
  }

  template <typename T>
  void put_value(const std::string& key, const T& value) const {
    static_assert(std::is_trivially_copyable_v<T>);
    throw_on_error(medusa_put_value(key.c_str(), &value, sizeof value));
  }

 private:
  int restored_ = 0;
  int exceptions_ = std::uncaught_exceptions();
};

// Returns null if the graph was not restored or could not be built; medusa_last_error() says which.
[[nodiscard]] inline CUgraphExec get_graph(const std::string& key) {
  CUgraphExec exec = nullptr;
  medusa_get_graph(key.c_str(), &exec);
  return exec;
}

// Launches a restored graph, even one that the driver refuses to build. Throws if the key was not restored.
inline void launch_graph(const std::string& key, CUstream stream) {
  throw_on_error(medusa_launch_graph(key.c_str(), stream));
}

// Returns nothing if the value was not restored, or has another size than T.
template <typename T>
[[nodiscard]] std::optional<T> get_value(const std::string& key) {
  static_assert(std::is_trivially_copyable_v<T>);
  const void* data = nullptr;
  size_t bytes = 0;
  if (medusa_get_value(key.c_str(), &data, &bytes) != MEDUSA_OK || bytes != sizeof(T)) return std::nullopt;
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

}  // namespace medusa
