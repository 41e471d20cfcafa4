#include "runtime/identity.hpp"

#include "runtime/declarations.hpp"
#include "serialization/unstaged.hpp"
#include "support/settings.hpp"

namespace medusa {

config_record process_identity(const device_table& devices) {
  std::string arguments;
  for (const config_entry& one : declarations().effective_config().entries)
    arguments += (arguments.empty() ? "" : " ") + one.value;

  std::string device = std::to_string(devices.at(0).ordinal);
  if (const std::string visible = settings::text("CUDA_VISIBLE_DEVICES"); !visible.empty())
    device += " of " + visible;

  // A launcher inside a batch job inherits the job's variables, so the innermost comes first.
  std::string rank;
  for (const char* name : {"RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    if (rank.empty()) rank = settings::text(name);
  }
  return {.entries = {{unstaged::arguments_key, arguments},
                      {unstaged::device_key, device},
                      {unstaged::rank_key, rank}}};
}

}  // namespace medusa
