// What the tests of capture's comparison share.
#pragma once

#include <unistd.h>

#include <array>
#include <nlohmann/json.hpp>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {

inline medusa_mode mode_now() {
  medusa_mode mode = MEDUSA_MODE_NORMAL;
  MUST(medusa_get_mode(&mode));
  return mode;
}

// Under `medusa capture` the program waits here to be stopped, as a server would wait for a request.
inline void become_ready() {
  const medusa_mode mode = mode_now();
  MUST(medusa_ready());
  if (mode == MEDUSA_MODE_RECORD || mode == MEDUSA_MODE_CHECK) pause();
}

inline bool wants_answers() {
  int wanted = 0;
  MUST(medusa_begin_answers(&wanted));
  return wanted != 0;
}

// Gives the first words of a buffer as an answer.
inline void answer_with(program& engine, const char* key, CUdeviceptr address,
                        medusa_answer_type type = MEDUSA_ANSWER_BYTES, unsigned flags = 0) {
  std::array<unsigned, words> values{};
  MUST(cuMemcpyAsync(as_address(values.data()), address, sizeof values, engine.stream));
  MUST(cuStreamSynchronize(engine.stream));
  MUST(medusa_put_answer(key, type, values.data(), sizeof values, flags));
}

inline nlohmann::json inspected(const scenario& starts) {
  return nlohmann::json::parse(run({starts.medusa, "inspect", "--json", starts.archive}).out);
}

inline nlohmann::json evidence_of(const scenario& starts) { return inspected(starts).at("evidence"); }

}  // namespace medusa::testing
