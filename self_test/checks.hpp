// The self-test's checks, and how one says that it has failed or cannot run.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "self_test/workbench.hpp"
#include "support/error.hpp"

namespace medusa::self_test {

class engine;

// A check throws this, with the reason, if the machine lacks what it tests. Any other exception is a failure.
class cannot_run : public error {
 public:
  using error::error;
};

// Tests an assumption that Medusa makes about the driver, without Medusa.
struct contract_check {
  std::string_view name;
  std::string_view feature;              // what a failure affects, in a user's words
  std::string (*run)(workbench& bench);  // returns a note on what the driver chose to do, or nothing
};

// Makes graphs of one kind, as an engine would. What they compute must be the same with and without Medusa.
struct graph_check {
  std::string_view name;
  std::string_view feature;
  void (*prepare)(engine& program);
};

[[nodiscard]] std::span<const contract_check> memory_contract();
[[nodiscard]] std::span<const contract_check> code_contract();
[[nodiscard]] std::span<const contract_check> graph_contract();

[[nodiscard]] std::span<const graph_check> node_checks();
[[nodiscard]] std::span<const graph_check> state_checks();
[[nodiscard]] std::span<const graph_check> rank_checks();
[[nodiscard]] std::span<const graph_check> unstaged_checks();

// `otherwise` says what the driver did wrong.
inline void expect(bool holds, std::string_view otherwise) {
  if (!holds) fail("{}", otherwise);
}

inline void expect_equal(unsigned long long actual, unsigned long long expected, std::string_view what) {
  if (actual != expected) fail("{} gave {}, and not {}", what, actual, expected);
}

inline void needs(bool is_there, std::string_view otherwise) {
  if (!is_there) fail<cannot_run>("{}", otherwise);
}

inline void needs_attribute(CUdevice_attribute which, std::string_view what) {
  needs(workbench::attribute(which) != 0, fmt::format("this GPU has no {}", what));
}

inline void needs_programmatic_launches() {
  needs(workbench::attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9,
        "this GPU has no programmatic launches");
}

inline void needs_two_gpus() { needs(workbench::device_count() >= 2, "it needs two GPUs"); }

inline void needs_peer_access() {
  needs_two_gpus();
  for (const CUdevice device : {0, 1}) {
    int can = 0;
    MUST_SUCCEED(cuDeviceCanAccessPeer(&can, device, 1 - device));
    needs(can != 0, "GPUs 0 and 1 have no peer access to each other");
  }
}

// Describes a table of 8 by 8 words at `address`, which must be aligned to 16 bytes.
[[nodiscard]] CUtensorMap tensor_map_of(CUdeviceptr address);

// The largest dynamic shared memory that every GPU since sm_70 allows, which is more than needs an opt-in.
inline constexpr unsigned large_shared_bytes = 64 << 10;

}  // namespace medusa::self_test
