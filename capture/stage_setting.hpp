// What follows from the named buffers and the live allocations at a stage's beginning. Engines have thousands
// of both, so stages share it for as long as neither changes.
#pragma once

#include <map>

#include "runtime/process.hpp"
#include "serialization/chunks.hpp"

namespace medusa {

struct stage_setting {
  stage_setting(const declarations& declared, std::shared_ptr<const memory_snapshot> live,
                chunk_sink& chunks);

  std::uint64_t declared_version;
  std::shared_ptr<const memory_snapshot> memory;
  chunk_id names;                                // a names_record
  std::map<std::uint64_t, std::string> name_of;  // by the address of an allocation, the first name in it
  std::map<size_class, std::size_t> racing;      // groups that several threads allocated, and how many
};

}  // namespace medusa
