// Decodes every record, graph and blob of an archive. A start decodes only the parts that it needs.
#pragma once

#include <functional>

#include "serialization/chunks.hpp"

namespace medusa {

// Throws a damaged_archive that names the rank and stage. Calls `step` after each graph and stage.
void check_all_records(
    const chunk_source& source, const index_record& index, const std::function<void()>& step = [] {});

}  // namespace medusa
