#include "serialization/chunks.hpp"

#include <algorithm>

#include "serialization/consistency.hpp"
#include "serialization/schema.hpp"
#include "serialization/wire.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

template <typename Record>
Record get_record(const chunk_source& source, const chunk_id& id, std::string_view what) {
  Record record = wire::decode<Record>(source.get(id), what);
  try {
    check_consistency(record);
  } catch (...) {
    wire::rethrow_about(what);
  }
  return record;
}

void check_size(const chunk_source& source, const chunk_id& id, std::uint64_t expected) {
  if (const std::uint64_t size = source.size_of(id); size != expected) {
    fail<damaged_archive>("chunk {} has {}, and its record says {}", id.hex(), count_text(size, "byte"),
                          expected);
  }
}

}  // namespace

blob put_blob(chunk_sink& sink, std::string_view bytes) {
  check_blob_size(bytes.size());
  blob stored{.size = bytes.size()};
  for (std::size_t start = 0; start < bytes.size(); start += limits::piece_bytes) {
    stored.pieces.push_back(sink.put(bytes.substr(start, limits::piece_bytes)));
  }
  return stored;
}

std::string get_blob(const chunk_source& source, const blob& stored) {
  check_consistency(stored);
  std::uint64_t left = stored.size;
  for (const chunk_id& piece : stored.pieces) {
    const std::uint64_t size = std::min(left, limits::piece_bytes);
    check_size(source, piece, size);
    left -= size;
  }
  if (stored.pieces.size() == 1) return source.get(stored.pieces.front());
  std::string bytes;
  for (const chunk_id& piece : stored.pieces) {
    const std::string part = source.get(piece);
    bytes.reserve(stored.size);
    bytes += part;
  }
  return bytes;
}

chunk_id put_record(chunk_sink& sink, const stage_record& record) { return sink.put(wire::encode(record)); }
chunk_id put_record(chunk_sink& sink, const config_record& record) { return sink.put(wire::encode(record)); }
chunk_id put_record(chunk_sink& sink, const names_record& record) { return sink.put(wire::encode(record)); }
chunk_id put_record(chunk_sink& sink, const layout_record& record) { return sink.put(wire::encode(record)); }
chunk_id put_record(chunk_sink& sink, const inputs_record& record) { return sink.put(wire::encode(record)); }
chunk_id put_record(chunk_sink& sink, const index_record& record) { return sink.put(wire::encode(record)); }
chunk_id id_of_record(const stage_record& record) { return digest_of(wire::encode(record)); }

stage_record get_stage(const chunk_source& source, const chunk_id& id) {
  return get_record<stage_record>(source, id, "a stage's record");
}

config_record get_config(const chunk_source& source, const chunk_id& id) {
  return wire::decode<config_record>(source.get(id), "a stage's config");
}

names_record get_names(const chunk_source& source, const chunk_id& id) {
  return get_record<names_record>(source, id, "a stage's list of names");
}

layout_record get_layout(const chunk_source& source, const chunk_id& id) {
  return get_record<layout_record>(source, id, "a rank's layout");
}

inputs_record get_inputs(const chunk_source& source, const chunk_id& id) {
  return get_record<inputs_record>(source, id, "a stage's list of inputs");
}

index_record get_index(const chunk_source& source, const chunk_id& id) {
  return get_record<index_record>(source, id, "the archive's index");
}

std::string get_contents(const chunk_source& source, const contents_record& record) {
  check_size(source, record.bytes, size_of_regions(record));
  return source.get(record.bytes);
}

std::vector<chunk_id> chunks_of(const stage_record& stage) {
  std::vector<chunk_id> ids{stage.config, stage.names};
  const auto add = [&](const blob& stored) {
    ids.insert(ids.end(), stored.pieces.begin(), stored.pieces.end());
  };
  for (const module_record& module : stage.modules) std::ranges::for_each(module.parts, add);
  for (const contents_record& contents : stage.contents) ids.push_back(contents.bytes);
  for (const value_record& value : stage.values) add(value.bytes);
  for (const graph_entry& entry : stage.graphs) ids.insert(ids.end(), {entry.shape, entry.base, entry.body});
  return ids;
}

}  // namespace medusa
