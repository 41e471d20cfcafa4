#pragma once

#include <string>

namespace medusa {

// Which archive a start restores from, and whom it tells how that went.
struct restore_options {
  std::string archive;   // if it is empty, the process restores nothing but still votes with the other ranks
  bool strict = false;   // a miss ends the process
  std::string report;    // a file to write, or empty
  std::string timeline;  // a file to write, or empty
  std::string journal;   // the folder for journals; set only in a checking start of `medusa capture`
};

}  // namespace medusa
