// What a shared library tells the dynamic loader.
#pragma once

#include <cstddef>
#include <set>
#include <string>

namespace medusa::testing {

struct shared_library {
  explicit shared_library(const std::string& path);

  std::set<std::string> exports;
  std::set<std::string> imports;
  std::set<std::string> locals;  // none if it is stripped
  std::set<std::string> needed;  // libraries
  std::size_t constructors = 0;
};

}  // namespace medusa::testing
