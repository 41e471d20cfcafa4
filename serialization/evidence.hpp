// What the starts of `medusa capture` tell the command so that it can compare them, and the plan by which the
// command tells a start what to look at. Like journals, these records last for one capture only.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "serialization/chunks.hpp"

namespace medusa {

// Bytes of a holder, which is an allocation or a module's global. A holder has the same id in every start,
// whatever its address is.
struct memory_span {
  std::uint64_t holder = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;

  auto operator<=>(const memory_span&) const = default;
  [[nodiscard]] bool overlaps(const memory_span& other) const {
    return holder == other.holder && offset < other.offset + other.size && other.offset < offset + size;
  }
};

// Whether any of `spans` overlaps `wanted`. They must not overlap each other.
[[nodiscard]] bool any_overlaps(const std::set<memory_span>& spans, const memory_span& wanted);

// An area is a run of memory that is compared under one description. It is cut into blocks, each with a
// digest. Their number is bounded, so larger weights need no more memory on the host.
inline constexpr std::uint64_t most_blocks = 64;
// Stands in place of the digest of a block that was not read.
inline constexpr std::uint64_t no_digest = 0;

[[nodiscard]] constexpr std::uint64_t block_bytes(std::uint64_t area_bytes) {
  return round_up(area_bytes / most_blocks + 1, 4096);
}
[[nodiscard]] constexpr std::uint64_t block_count(std::uint64_t area_bytes) {
  return round_up(area_bytes, block_bytes(area_bytes)) / block_bytes(area_bytes);
}
// The part of `area` that is its block with this number.
[[nodiscard]] range block_of(range area, std::uint64_t number);
[[nodiscard]] memory_span block_of(const memory_span& area, std::uint64_t number);

enum class area_kind : std::uint32_t { buffer, weights, global };

struct area_seen {
  memory_span span;
  area_kind kind = area_kind::buffer;
  std::string description;           // `buffer "kv" (2.0 MiB at 0x2f0000000000)`
  std::uint64_t holder_address = 0;  // in this start
  std::uint32_t stage_id = 0;        // 0, or 1 + the index of the stage that allocated or loaded the holder
  bool must_exist = false;           // a changed global: a start without its module would get it unchanged
  bool may_swap = false;  // several threads allocated buffers of its size, so another may be in its place
  std::vector<std::uint64_t> digests;
  // Small areas also have digests for which each pointer was replaced by what it points at, since globals and
  // host memory move between starts. Two blocks agree if either kind of digest does.
  std::vector<std::uint64_t> portable_digests;
};

struct kernel_seen {
  module_record module;
  kernel_record kernel;  // its name, device, kind and attributes
};

// A process's state before any request. A later entry replaces an earlier one.
struct state_seen {
  std::uint32_t after_stages = 0;  // how many stages had ended
  bool is_final = false;           // taken at the end of start-up, and not just because a stage had ended
  std::vector<area_seen> areas;
  std::vector<kernel_seen> kernels;
  std::vector<module_record> modules;  // the modules that have globals
};

// The records below identify a graph by the digest of its key.

// A graph as the driver's getters describe it. Two graphs agree if either kind of digest does.
struct graph_seen {
  digest graph;
  digest exact;
  digest portable;  // with pointers to globals replaced by what they point at
};

enum class answer_type : std::uint32_t { bytes, float32, float64 };

struct answer_given {
  std::string key;
  answer_type type = answer_type::bytes;
  bool is_eager = false;
  blob bytes;
  std::vector<digest> graphs;  // the restored graphs that were launched since the previous answer
};

// Restored graphs that were launched after the process's last answer: until ready, or for the probe.
struct graphs_launched {
  bool by_probe = false;
  std::vector<digest> graphs;
};

// If the command fails after this entry, a replay may be the cause.
struct replays_began {};

// In `inputs` and `outputs`, a pointer counts as what it points at. But a number can spell an address that is
// mapped in one start only, so there are digests of the bytes as they are too. Either kind may agree.
struct graph_replayed {
  digest graph;
  digest inputs;
  std::vector<digest> outputs;  // of what each of several runs wrote
  digest exact_inputs;
  std::vector<digest> exact_outputs;
};

// What a recorded stage changed in memory that was there before it.
struct stage_changes {
  std::uint32_t stage = 0;
  std::vector<memory_span> repaired;  // blocks whose changed bytes the stage now saves
  std::vector<memory_span> lost;      // blocks that a restore of the stage leaves as they were
  std::vector<memory_span> saved;     // watched blocks that the stage changes, and saves in some way
  std::uint64_t repaired_bytes = 0;
};

// Memory that a stage may have read, as one start saw it.
struct input_seen {
  memory_span span;
  std::string description;
  input_record input;
  bool is_required = false;  // the stage is known to have read it
};

struct cache_noted {
  std::string variable;  // names the cache's folder; may be empty
  bool was_filled = false;
  std::uint32_t stage = 0;  // carries the cache's files
};

// A stage that has been saved, or is yet to be, and that would change a result if it were restored.
struct stage_objection {
  std::uint32_t stage = 0;
  std::string reason;  // completes "it always runs: "
};

// The command makes these requests, in this order, of a start that it ends by a URL or a probe.
enum class request : std::uint32_t { take_state, finish };

struct request_served {
  request which = request::take_state;
};

// Part of the comparison could not be made.
struct evidence_failed {
  std::string message;
};

struct rank_plan {
  std::uint32_t rank = 0;
  // For a program that is never ready: the state is taken when this many stages have ended.
  std::uint32_t state_after_stages = 0;
  // What an earlier normal start saw. A checking start looks at the same areas and kernels.
  state_seen expected;
  std::vector<digest> replays;     // for a checking start
  std::vector<area_seen> watched;  // for a recording start: blocks that differed, each as an area
  // For a recording start, once a checking start has lacked a module: those that an earlier recording needed
  // the program to load.
  std::vector<module_record> earlier_modules;
};

struct archive_path {
  std::string path;
};

struct evidence_plan {
  bool compares = false;
  bool guesses_last_stage = false;  // a first recording takes the state after any stage that may be the last
  bool takes_requests = false;
  bool skips_replays = false;
  bool watches_stages = false;  // a recording start finds what each stage changes
  std::vector<stage_objection> objections;
  std::vector<rank_plan> ranks;
  std::vector<archive_path> verified_archives;  // under `medusa verify`; the start reads their conditions
};

// Plans and requests are files in the start's folder of journals. A start with no plan file gets the default
// plan.
void write_plan(const std::string& folder, const evidence_plan& plan);
[[nodiscard]] evidence_plan read_plan(const std::string& folder);
void make_request(const std::string& folder, request which);
[[nodiscard]] bool is_requested(const std::string& folder, request which);

}  // namespace medusa
