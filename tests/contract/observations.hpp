// What contract tests learn about a driver where NVIDIA documents no answer. Each call prints a line, and
// adds to the results that MEDUSA_CONTRACT_RESULTS asks for. docs/emulator.md describes those.
#pragma once

#include <cuda.h>

#include <string>
#include <vector>

namespace medusa::testing {

// An answer that the emulator has to give too. It must be the same in every run, so observe the class of an
// address or a measurement, such as "below 2^40", and `note` its value.
void observe(const std::string& question, const std::string& answer);
void observe(const std::string& question, CUresult status);
void observe(const std::string& question, long long number);

// Whether the driver has a quirk of emulator/driver/quirks.def.
void observe_quirk(const std::string& name, bool is_present);

// A value that is kept for people to read, and never compared.
void note(const std::string& question, const std::string& value);
void note(const std::string& question, long long number);

struct observation {
  enum kind_type { answer, quirk, note } kind = answer;
  std::string question;
  std::string value;
};

// Takes over the observations that a child process has printed.
void adopt_observations(const std::string& output);

// Returns the observations that have been made since the last call.
[[nodiscard]] std::vector<observation> take_observations();

}  // namespace medusa::testing
