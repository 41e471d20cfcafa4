// A stage's record, with this process's handles for what the record names.
#pragma once

#include <cstring>

#include "runtime/ranks/collectives.hpp"
#include "serialization/records.hpp"

namespace medusa {

struct restored_stage {
  struct kernel {
    CUfunction function = nullptr;
    CUkernel in_library = nullptr;  // null for a module's
  };

  stage_record record;
  std::vector<CUcontext> contexts;  // by device; null where there is none
  std::vector<kernel> kernels;
  std::vector<std::uint64_t> globals;
  std::vector<CUevent> events;
  std::vector<ncclComm_t> communicators;
  std::vector<std::string> values;

  [[nodiscard]] std::uint64_t address(const place& where) const {
    return where.global == 0 ? where.address : globals.at(where.global - 1) + where.address;
  }

  void apply(const std::vector<patch>& patches, std::string& bytes) const {
    for (const patch& one : patches) {
      const std::uint64_t target = address(one.target);
      std::memcpy(&bytes.at(one.offset), &target, sizeof target);
    }
  }
};

}  // namespace medusa
