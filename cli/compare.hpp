// Compares an archive with a fresh capture of the same program.
//
// The two may have put their buffers at different addresses, so a pointer stands for the allocation that it
// points into and its offset. Structs hold garbage in their padding, so only the pointers in them are
// compared.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "serialization/archive.hpp"

namespace medusa::cli {

// The first difference. Its message says where it is, and what each side has.
class difference : public error {
 public:
  using error::error;
};

// Throws "<what> is <archived> in the archive, and <live> now".
[[noreturn]] void differ(std::string_view what, std::string_view archived, std::string_view live);

template <typename Value>
void expect_same(std::string_view what, const Value& archived, const Value& live) {
  if (archived != live) differ(what, fmt::format("{}", archived), fmt::format("{}", live));
}

// Runs `compare`, and puts `where()` in front of the difference that it throws.
template <typename Where, typename Compare>
void within(const Where& where, const Compare& compare) {
  try {
    compare();
  } catch (const difference& found) {
    fail<difference>("{}: {}", where(), found.what());
  }
}

// A struct of up to 8 bytes cannot be told from a number, but garbage in its padding differs between any two
// starts, and a number does not.
struct padding_map {
  // A kernel's name, the number of a parameter, and which 4 bytes of it.
  std::set<std::tuple<std::string, std::size_t, int>> varying;
  bool is_learning = false;  // two fresh starts are being compared, so what differs is added
  bool met_a_difference = false;
};

struct comparison {
  padding_map* padding = nullptr;
  std::uint64_t graphs = 0;
  std::uint64_t nodes = 0;
  // Bytes that differ, and are either padding or numbers inside a struct.
  std::uint64_t unclear_nodes = 0;
  std::string first_unclear_kernel;
  std::vector<std::string> changed_values;
};

// One side's stage.
class stage_view {
 public:
  stage_view(const stage_record& stage, range fixed_addresses);

  // The live allocation that `address` points into or just past, or null.
  [[nodiscard]] const allocation_record* holder_of(std::uint64_t address) const;

  const stage_record& record;
  const range addresses;

 private:
  std::map<std::uint64_t, const allocation_record*> allocations_;
};

// Both throw a difference.
void compare_graphs(const graph& archived, const stage_view& archived_stage, const graph& live,
                    const stage_view& live_stage, comparison& totals);
[[nodiscard]] comparison compare_archives(const archive& archived, const archive& live,
                                          const std::function<void(const comparison&)>& after_graph,
                                          padding_map* padding = nullptr);

}  // namespace medusa::cli
