// Checks decoded records before any code indexes, allocates or copies by the numbers in them.
// Each check throws a damaged_archive that names the first fault.
#pragma once

#include "serialization/chunks.hpp"

namespace medusa {

void check_blob_size(std::uint64_t bytes);
// Throws if the regions together are larger than a chunk may be.
[[nodiscard]] std::uint64_t size_of_regions(const contents_record& record);

void check_consistency(const blob& stored);
void check_consistency(const stage_record& stage);
void check_consistency(const config_record& config);
void check_consistency(const names_record& names);
void check_consistency(const layout_record& layout);
void check_consistency(const inputs_record& record);
void check_consistency(const index_record& index);

// The caller has already checked the stage, and that the graph is within the limits.
void check_consistency(const graph& saved, const stage_record& stage);

}  // namespace medusa
