#include "restore/archive/prepared_stage.hpp"

#include <algorithm>

#include "serialization/chunks.hpp"

namespace medusa {
namespace {

// Hashes some of the record's lists in their encoded form, so that no field can be forgotten. To avoid
// copies, the lists are swapped into an empty record and back.
digest digest_of_lists(stage_record& record, auto... lists) {
  stage_record part{.device = record.device};
  (std::swap(part.*lists, record.*lists), ...);
  const digest result = id_of_record(part);
  (std::swap(part.*lists, record.*lists), ...);
  return result;
}

}  // namespace

prepared_stage::prepared_stage(stage_record record)
    : code(digest_of_lists(record, &stage_record::devices, &stage_record::files, &stage_record::modules,
                           &stage_record::kernels)),
      dependencies(digest_of_lists(record, &stage_record::dependencies)),
      has_exports(std::ranges::any_of(record.allocations, &allocation_record::exported) ||
                  std::ranges::any_of(record.dependencies, &allocation_record::exported)) {
  scratch = record.scratch;
  // Older archives list the scratch marks in each buffer.
  for (const auto* buffers : {&record.dependencies, &record.allocations}) {
    for (const allocation_record& one : *buffers)
      scratch.insert(scratch.end(), one.scratch.begin(), one.scratch.end());
  }
  stage = std::make_shared<restored_stage>(restored_stage{std::move(record)});
  // The program waits while a stage is applied, so the room for its handles is allocated here.
  stage->contexts.reserve(stage->record.devices.size());
  stage->kernels.reserve(stage->record.kernels.size());
}

}  // namespace medusa
