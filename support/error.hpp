#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace medusa {

// The base of Medusa's exceptions. The message is for users: it names what failed and why.
class error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename Error = error, typename... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Error(fmt::format(format, std::forward<Arguments>(arguments)...));
}

// Throws "<what>: <errno's text>".
[[noreturn]] void fail_with_errno(const std::string& what);

}  // namespace medusa
