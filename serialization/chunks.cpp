#include "serialization/chunks.hpp"

#include <algorithm>
#include <map>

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

template <typename Record>
std::vector<Record> get_chain(const chunk_source& source, chunk_id id, const chunk_test& is_known,
                              std::string_view what) {
  std::vector<Record> chain;
  // An id is the digest of its chunk's bytes, so a chain cannot form a cycle.
  while (!is_known(id)) {
    id = chain.emplace_back(get_record<Record>(source, id, what)).previous;
    if (id == chunk_id{}) break;
  }
  std::ranges::reverse(chain);
  return chain;
}

bool is_never_known(const chunk_id&) { return false; }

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

std::vector<config_record> get_config_chain(const chunk_source& source, const chunk_id& id,
                                            const chunk_test& is_known) {
  return get_chain<config_record>(source, id, is_known, "a stage's config");
}

std::vector<names_record> get_names_chain(const chunk_source& source, const chunk_id& id,
                                          const chunk_test& is_known) {
  return get_chain<names_record>(source, id, is_known, "a stage's list of names");
}

config_record get_config(const chunk_source& source, const chunk_id& id) {
  std::vector<config_record> chain = get_config_chain(source, id, is_never_known);
  if (chain.size() == 1) return std::move(chain.front());
  std::map<std::string, std::string> values;
  for (const config_record& changes : chain) {
    for (const auto& [key, value] : changes.entries) values[key] = value;
  }
  config_record whole;
  for (const auto& [key, value] : values) whole.entries.push_back({key, value});
  return whole;
}

names_record get_names(const chunk_source& source, const chunk_id& id) {
  std::map<std::string, range> buffers;
  for (const names_record& changes : get_names_chain(source, id, is_never_known)) {
    for (const auto& [name, addresses] : changes.buffers) buffers[name] = addresses;
  }
  names_record whole;
  for (const auto& [name, addresses] : buffers) {
    if (addresses.address != 0) whole.buffers.push_back({name, addresses});
  }
  return whole;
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
