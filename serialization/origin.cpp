#include "serialization/origin.hpp"

#include "serialization/plan_schema.hpp"
#include "serialization/wire.hpp"

namespace medusa {

std::string pack_words(const word_list& words) {
  std::string packed;
  for (const std::string& word : words) packed += word + '\0';
  return packed;
}

word_list unpack_words(std::string_view packed) {
  word_list words;
  for (std::size_t end = 0; (end = packed.find('\0')) != packed.npos; packed.remove_prefix(end + 1))
    words.emplace_back(packed.substr(0, end));
  return words;
}

command_outline outline_of(const origin_record& origin) {
  return outline_of(unpack_words(origin.command), unpack_words(origin.variables),
                    origin.needs_same_arguments);
}

void put_origin(chunk_sink& sink, const origin_record& origin) {
  sink.put(std::string(origin_magic) + wire::encode(origin));
}

std::optional<origin_record> get_origin(const archive& opened) {
  const std::string bytes = opened.get(opened.first_chunk());
  if (!bytes.starts_with(origin_magic)) return std::nullopt;
  return wire::decode<origin_record>(std::string_view(bytes).substr(origin_magic.size()), "the origin");
}

std::string tag_of(const origin_record& origin) {
  const command_outline outline = outline_of(origin);
  digest all = chain(digest_of(pack_words(outline.operands)), pack_words(outline.options));
  all = chain(all, origin.program);
  for (const file_record& each : origin.needed) all = chain(all, each.id);
  for (const file_record& each : origin.used) all = chain(all, each.id);
  return all.hex().substr(0, 8);
}

}  // namespace medusa
