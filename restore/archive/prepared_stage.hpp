// All of a stage that follows from the archive alone, so that another thread can have it ready.
#pragma once

#include <memory>
#include <optional>

#include "restore/archive/restored_stage.hpp"
#include "serialization/graph_store.hpp"

namespace medusa {

struct prepared_stage {
  explicit prepared_stage(stage_record record);

  std::shared_ptr<restored_stage> stage;  // only its record is filled in
  // Stages that agree in one of these ask the same of the process.
  digest code;          // of its devices, files, modules and kernels
  digest dependencies;  // of those
  bool has_exports = false;
  std::vector<graph> graphs;           // its first ones, as far as they are decoded
  std::optional<graph_reader> reader;  // has what the others share
};

}  // namespace medusa
