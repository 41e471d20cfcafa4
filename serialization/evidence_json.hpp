// An archive's evidence as JSON, for `medusa inspect --json` and the report.
#pragma once

#include "serialization/evidence_text.hpp"

namespace medusa {

template <typename Json>
[[nodiscard]] Json evidence_json(const index_record& index) {
  Json evidence{{"level", code_of(index.evidence.level)}, {"summary", evidence_clause(index)}};
  for (const auto& [name, number] : evidence_numbers(index)) evidence[name] = number;
  evidence["noisy_values"] = Json::array();
  for (const noisy_value& one : index.evidence.noisy_values) evidence["noisy_values"].push_back(one.name);
  return evidence;
}

}  // namespace medusa
