// A made-up capture with every kind of record and node. tests/fixtures/version-1.medusa holds it,
// so its values stay as they are, and a later field stays zero in it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "serialization/chunks.hpp"

namespace medusa::testing {

class memory_store final : public chunk_sink, public chunk_source {
 public:
  chunk_id put(std::string_view bytes) override;
  [[nodiscard]] std::string get(const chunk_id& id) const override;

  std::map<chunk_id, std::string> chunks;
};

inline constexpr range sample_addresses{0x2F0000000000, 4ULL << 40};
inline constexpr std::uint64_t sample_weights = sample_addresses.address;
inline constexpr std::uint64_t sample_output = sample_addresses.address + 0x200000;

[[nodiscard]] machine_record sample_machine();

// Its nodes are: 0 and 1 kernels, 2 a copy, 3 a fill, 4 and 5 events, 6 a collective, 7 a child, 8 empty.
// Node 0's parameters are a pointer, the batch size and a struct {pointer, 8 bytes of padding, global}.
// All batch sizes give one shape.
[[nodiscard]] graph sample_graph(std::uint32_t batch);

// All of it but its graphs.
[[nodiscard]] stage_record sample_stage(chunk_sink& sink);

// The graphs' keys are "<name>/0", "<name>/1" and so on.
[[nodiscard]] stage_entry put_stage(chunk_sink& sink, const std::string& name, stage_record stage,
                                    const std::vector<graph>& graphs);
[[nodiscard]] index_record index_of(chunk_sink& sink, std::vector<stage_entry> stages);

// Two ranks of four. Each has "decode" with the graphs of batch sizes 1, 2 and 8, and two unsaved stages.
[[nodiscard]] index_record put_sample(chunk_sink& sink);

void write_archive(const std::string& path,
                   const std::function<index_record(chunk_sink&)>& fill = put_sample);

void set_word(std::string& bytes, std::size_t offset, std::uint64_t word);

// Makes the checksums of an archive's header, table and frames right again, as far as it can find them.
void repair_checksums(std::string& archive_bytes);

}  // namespace medusa::testing
