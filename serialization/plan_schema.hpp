// The field tables of the start plan's and the origin's records, which follow the rules of schema.hpp.
#pragma once

#include "serialization/origin.hpp"
#include "serialization/schema.hpp"
#include "serialization/start_plan.hpp"

namespace medusa {

// NOLINTBEGIN(bugprone-macro-parentheses)
#define MEDUSA_FIELDS(record, ...)                                  \
  void wire_fields(record& r, auto&& visit) { visit(__VA_ARGS__); } \
  constexpr const char* wire_names(const record&) { return #__VA_ARGS__; }
// NOLINTEND(bugprone-macro-parentheses)

MEDUSA_FIELDS(cached_file, r.path, r.mode, r.modified, r.bytes)
MEDUSA_FIELDS(cache_record, r.name, r.folder, r.gpus, r.files)
MEDUSA_FIELDS(read_file_record, r.path, r.size, r.parts, r.argument)
MEDUSA_FIELDS(phase_record, r.name, r.normal, r.restored)
MEDUSA_FIELDS(plan_record, r.command, r.gpus, r.caches, r.start_cache, r.reads, r.program_memory, r.phases)
MEDUSA_FIELDS(origin_record, r.command, r.variables, r.needs_same_arguments, r.lacks_other_hosts, r.program,
              r.needed, r.used, r.finds_python_on_path)

#undef MEDUSA_FIELDS

}  // namespace medusa
