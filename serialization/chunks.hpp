// Chunks, and the records and blobs that are stored in them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "serialization/records.hpp"
#include "support/error.hpp"

namespace medusa {

// Data that is truncated, altered, inconsistent or past a limit.
class damaged_archive : public error {
 public:
  using error::error;
};

// These limits are well above real use. Writers refuse to exceed them, and readers refuse data that does.
namespace limits {
inline constexpr std::uint64_t chunk_bytes = 128ULL << 20;
inline constexpr std::uint64_t piece_bytes = 16ULL << 20;  // of a blob or of saved contents, as written
inline constexpr std::uint64_t blob_bytes = 2ULL << 30;
inline constexpr std::uint64_t graph_nodes = 500'000;  // with those of child graphs
inline constexpr std::uint32_t graph_nesting = 16;
inline constexpr std::uint32_t devices = 64;
inline constexpr std::uint64_t graph_edges = 2'000'000;       // with those of child graphs
inline constexpr std::uint64_t argument_bytes = 64ULL << 10;  // of one kernel node
// The memory that the lists and text of one record may take once they are decoded.
inline constexpr std::uint64_t decoded_bytes = 256ULL << 20;
inline constexpr std::uint64_t archive_chunks = 1'000'000;
}  // namespace limits

class chunk_sink {
 public:
  virtual ~chunk_sink() = default;
  virtual chunk_id put(std::string_view bytes) = 0;
};

class chunk_source {
 public:
  virtual ~chunk_source() = default;
  // Returns a chunk's bytes. Throws damaged_archive unless they match `id`. Safe on several threads.
  [[nodiscard]] virtual std::string get(const chunk_id& id) const = 0;
  // A source that knows a chunk's size without reading it overrides this.
  [[nodiscard]] virtual std::uint64_t size_of(const chunk_id& id) const { return get(id).size(); }
};

[[nodiscard]] blob put_blob(chunk_sink& sink, std::string_view bytes);
[[nodiscard]] std::string get_blob(const chunk_source& source, const blob& stored);

[[nodiscard]] chunk_id put_record(chunk_sink& sink, const stage_record& record);
[[nodiscard]] chunk_id put_record(chunk_sink& sink, const config_record& record);
[[nodiscard]] chunk_id put_record(chunk_sink& sink, const names_record& record);
[[nodiscard]] chunk_id put_record(chunk_sink& sink, const layout_record& record);
[[nodiscard]] chunk_id put_record(chunk_sink& sink, const inputs_record& record);
[[nodiscard]] chunk_id put_record(chunk_sink& sink, const index_record& record);
// Returns the id that put_record would give the record, without storing it.
[[nodiscard]] chunk_id id_of_record(const stage_record& record);

// The returned stage is consistent: its indices are in range, its enums are known, no range
// wraps, a place in a global and the bytes it starts lie in that global, and patches lie in their bytes.
[[nodiscard]] stage_record get_stage(const chunk_source& source, const chunk_id& id);
// get_config and get_names follow `previous`, and return the whole config or list of names.
[[nodiscard]] config_record get_config(const chunk_source& source, const chunk_id& id);
[[nodiscard]] names_record get_names(const chunk_source& source, const chunk_id& id);
[[nodiscard]] layout_record get_layout(const chunk_source& source, const chunk_id& id);
[[nodiscard]] inputs_record get_inputs(const chunk_source& source, const chunk_id& id);
[[nodiscard]] index_record get_index(const chunk_source& source, const chunk_id& id);
// Returns the bytes of all the record's regions.
[[nodiscard]] std::string get_contents(const chunk_source& source, const contents_record& record);

// A config or a list of names may be stored as the changes since a `previous` record. The two functions below
// return the record `id` and its predecessors as they are stored, oldest first. They go back to a whole
// record, or stop short of the first record that the caller knows already.
using chunk_test = std::function<bool(const chunk_id&)>;
[[nodiscard]] std::vector<config_record> get_config_chain(const chunk_source& source, const chunk_id& id,
                                                          const chunk_test& is_known);
[[nodiscard]] std::vector<names_record> get_names_chain(const chunk_source& source, const chunk_id& id,
                                                        const chunk_test& is_known);

// Whether the stage has a record.
[[nodiscard]] inline bool is_saved(const stage_entry& stage) {
  return stage.always_runs.empty() && !stage.discarded;
}

// Turns a saved stage into one that always runs, because restoring it could change a result.
inline void make_always_run(stage_entry& stage, const std::string& reason) {
  stage.always_runs = reason;
  stage.record = {};
  stage.would_differ = true;
}

// Returns the chunks that a stage's record names, in the order in which a restore needs them. An id may
// repeat.
[[nodiscard]] std::vector<chunk_id> chunks_of(const stage_record& stage);

}  // namespace medusa
