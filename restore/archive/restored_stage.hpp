// A stage's record, with this process's handles for the things that the record lists. Each vector of handles
// is in the order of the record's list of the same name.
#pragma once

#include <cstring>

#include "runtime/ranks/collectives.hpp"
#include "serialization/records.hpp"

namespace medusa {

struct process_state;

struct restored_stage {
  struct kernel {
    CUfunction function = nullptr;
    CUkernel in_library = nullptr;  // null if the kernel comes from a CUmodule, and not from a CUlibrary
  };

  stage_record record;
  std::vector<CUcontext> contexts;  // by device; null where there is none
  std::vector<kernel> kernels;
  std::vector<std::uint64_t> globals;  // their addresses
  std::vector<CUevent> events;
  std::vector<ncclComm_t> communicators;
  std::vector<std::string> values;
  process_state* process = nullptr;  // the owner of these handles

  [[nodiscard]] std::uint64_t address(const place& where) const {
    return where.global == 0 ? where.address : globals.at(where.global - 1) + where.address;
  }

  // Writes this process's address of each patch's target into `bytes`.
  void apply(const std::vector<patch>& patches, std::string& bytes) const {
    for (const patch& one : patches) {
      const std::uint64_t target = address(one.target);
      std::memcpy(&bytes.at(one.offset), &target, sizeof target);
    }
  }
};

}  // namespace medusa
