// Forecasts, without starting the command, whether an archive was made for this machine and command.
#pragma once

#include "cli/commands.hpp"
#include "serialization/records.hpp"

namespace medusa::cli {

struct local_gpus {
  std::vector<machine_record> machines;  // one for each model that this process can see
  std::string problem;                   // why there is none
};

// Asks the driver in a child process, so that this one holds nothing of a GPU afterwards.
[[nodiscard]] local_gpus find_gpus(bool emulate);

struct forecast {
  bool fits = false;
  std::string text;                     // names the archive that fits, or says why none does
  std::vector<std::string> unreadable;  // a message for each file of a folder that cannot be opened
};

// It writes nothing, and reads all of an archive before it says that it fits.
[[nodiscard]] forecast forecast_for(const options& chosen, const local_gpus& gpus);

}  // namespace medusa::cli
