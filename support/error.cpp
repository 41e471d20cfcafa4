#include "support/error.hpp"

#include <cerrno>
#include <system_error>

namespace medusa {

void fail_with_errno(const std::string& what) {
  const int number = errno;
  fail("{}: {}", what, std::generic_category().message(number));
}

}  // namespace medusa
