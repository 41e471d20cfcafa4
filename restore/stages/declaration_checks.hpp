// Compares the program's config and named buffers with those that a stage recorded, and throws a `miss` for
// the first difference.
//
// The previous stage's lists have matched already. So only the keys that have changed since, in the program
// or in the archive, are compared, and a stage costs the same however long the lists are.
#pragma once

#include <optional>

#include "runtime/declarations.hpp"
#include "serialization/chunks.hpp"

namespace medusa {

class declaration_checker {
 public:
  explicit declaration_checker(declarations& declared) : declared_(declared) {}

  void check_config(const chunk_source& chunks, const chunk_id& recorded);
  void check_names(const chunk_source& chunks, const chunk_id& recorded);

 private:
  declarations& declared_;
  // The records that matched last.
  std::optional<chunk_id> config_;
  std::optional<chunk_id> names_;
};

}  // namespace medusa
