// The parts of a stage that can be decoded from the archive alone, without the driver or the program. A
// background thread prepares them before the stage begins: see read_ahead.hpp.
#pragma once

#include <memory>
#include <optional>

#include "restore/archive/restored_stage.hpp"
#include "serialization/graph_store.hpp"

namespace medusa {

struct prepared_stage {
  explicit prepared_stage(stage_record record);

  std::shared_ptr<restored_stage> stage;  // only its record is filled in, until the stage is applied
  chunk_id record_id;                     // where that record can be read again
  // Two stages with the same digest need the same of the process, so one check can serve both.
  digest code;                         // of the lists of devices, files, modules and kernels
  digest dependencies;                 // of the list of dependencies
  bool has_exports = false;            // other ranks open some of its buffers
  std::vector<range> scratch;          // the memory that it marks as scratch
  std::vector<graph> graphs;           // the stage's first graphs, as many as have been decoded
  std::optional<graph_reader> reader;  // has cached the shapes and bases of the remaining graphs
};

}  // namespace medusa
