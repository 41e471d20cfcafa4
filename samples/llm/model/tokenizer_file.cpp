// Reads the parts of tokenizer.json that byte-level BPE models use, and refuses the rest by name.
#include "samples/llm/log.hpp"
#include "samples/llm/model/json.hpp"
#include "samples/llm/model/tokenizer.hpp"

namespace medusa::llm {
namespace {

constexpr int largest_id = (1 << 22) - 1;

// What the ByteLevel step splits by, unless it is told not to.
constexpr const char* gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

int as_id(const json& value) { return static_cast<int>(as_integer(value, "token id", 0, largest_id)); }

void set_bytes(tokenizer_rules& rules, std::size_t id, std::string bytes) {
  if (id >= rules.bytes_of_token.size()) rules.bytes_of_token.resize(id + 1);
  rules.bytes_of_token[id] = std::move(bytes);
}

// A stage of the pipeline is null, one step, or a Sequence of steps under the key `list`.
std::vector<const json*> steps_of(const json& stage, const char* list) {
  if (stage.is_null()) return {};
  if (text_field(stage, "type") != "Sequence") return {&stage};
  std::vector<const json*> steps;
  for (const json& child : array_field(stage, list)) {
    for (const json* step : steps_of(child, list)) steps.push_back(step);
  }
  return steps;
}

void read_normalizer(const json& stage, tokenizer_rules& rules) {
  for (const json* step : steps_of(stage, "normalizers")) {
    const std::string type = text_field(*step, "type");
    if (type != "NFC") fail("{} is not implemented, only NFC", type);
    rules.nfc = true;
  }
}

void read_pre_tokenizer(const json& stage, tokenizer_rules& rules) {
  const auto steps = steps_of(stage, "pretokenizers");
  if (steps.empty() || text_field(*steps.back(), "type") != "ByteLevel") {
    fail("its last step is not ByteLevel, and only byte-level BPE is implemented");
  }
  for (const json* step : steps) {
    const std::string type = text_field(*step, "type");
    if (step == steps.back()) {
      if (flag_field(*step, "add_prefix_space", false)) fail("add_prefix_space is not implemented");
      if (flag_field(*step, "use_regex", true)) rules.splitters.emplace_back(gpt2_pattern);
    } else if (type == "Digits") {
      rules.splitters.emplace_back(flag_field(*step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "Split") {
      if (text_field(*step, "behavior") != "Isolated" || flag_field(*step, "invert", false)) {
        fail("Split is implemented only with behavior Isolated and without invert");
      }
      rules.splitters.emplace_back(text_field(object_field(*step, "pattern"), "Regex"));
    } else {
      fail("{} is not implemented, only Digits, Split and a last ByteLevel", type);
    }
  }
}

// A merge is "left right" in older files, and ["left", "right"] in newer ones.
std::pair<std::string, std::string> parse_merge(const json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return {merge[0].get<std::string>(), merge[1].get<std::string>()};
  }
  const std::string text = merge.is_string() ? merge.get<std::string>() : "";
  const std::size_t space = text.find(' ');
  if (space == std::string::npos) fail("the merge {} is not a pair of tokens", excerpt(merge));
  return {text.substr(0, space), text.substr(space + 1)};
}

void read_model(const json& model, tokenizer_rules& rules) {
  const std::string type = text_field(model, "type", "BPE");
  if (type != "BPE") fail("{} is not implemented, only BPE", type);
  if (flag_field(model, "byte_fallback", false)) {
    fail("byte_fallback (SentencePiece, as in Llama 2) is not implemented, only byte-level BPE");
  }
  for (const char* name : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!text_field(model, name, "").empty()) fail("{} is not implemented", name);
  }
  const bool ignore_merges = flag_field(model, "ignore_merges", false);

  std::unordered_map<std::string, int> ids;
  for (const auto& entry : object_field(model, "vocab").items()) {
    const int id = ids[entry.key()] = as_id(entry.value());
    set_bytes(rules, id, bytes_spelled_by(entry.key()));
    if (ignore_merges) rules.whole_words[rules.bytes_of_token[id]] = id;
  }
  const auto id_of = [&](const std::string& spelling) {
    const auto found = ids.find(spelling);
    return found == ids.end() ? -1 : found->second;
  };
  const std::string unknown = text_field(model, "unk_token", "");
  for (int byte = 0; byte < 256; ++byte) {
    const int id = id_of(spell_byte(byte));
    rules.token_of_byte[byte] = id >= 0 || unknown.empty() ? id : id_of(unknown);
  }
  int priority = 0;
  for (const json& merge : array_field(model, "merges")) {
    const auto [left, right] = parse_merge(merge);
    const std::array tokens = {id_of(left), id_of(right), id_of(left + right)};
    if (std::ranges::min(tokens) < 0) fail("the merge {} needs a token that is not in vocab", excerpt(merge));
    rules.merges[tokenizer_rules::pair(tokens[0], tokens[1])] = {priority++, tokens[2]};
  }
}

void read_added_tokens(const json& list, tokenizer_rules& rules) {
  for (const json& added : list) {
    const std::string text = text_field(added, "content");
    if (text.empty()) fail("a token has no content");
    for (const char* name : {"single_word", "lstrip", "rstrip"}) {
      if (flag_field(added, name, false)) fail("{} is not implemented, and {} has it", name, text);
    }
    const int id = as_id(field(added, "id"));
    rules.added_tokens.push_back({text, id});
    set_bytes(rules, id, flag_field(added, "special", false) ? "" : bytes_spelled_by(text));
  }
}

void read_post_processor(const json& stage, tokenizer_rules& rules) {
  for (const json* step : steps_of(stage, "processors")) {
    const std::string type = text_field(*step, "type");
    if (type == "ByteLevel") continue;  // it only trims offsets
    if (type != "TemplateProcessing") fail("{} is not implemented, only TemplateProcessing", type);
    std::vector<int>* side = &rules.prefix;
    for (const json& piece : array_field(*step, "single")) {
      if (!field(piece, "Sequence").is_null()) {
        side = &rules.suffix;
        continue;
      }
      const std::string name = text_field(object_field(piece, "SpecialToken"), "id");
      const json& special = object_field(object_field(*step, "special_tokens"), name.c_str());
      for (const json& id : array_field(special, "ids")) side->push_back(as_id(id));
    }
  }
}

}  // namespace

tokenizer_rules read_tokenizer(const std::filesystem::path& path) {
  return about(path.string(), [&] {
    const json file = read_object(path);
    tokenizer_rules rules;
    const auto read = [&](const char* name, void (*reader)(const json&, tokenizer_rules&)) {
      about(name, [&] { reader(field(file, name), rules); });
    };
    read("model", read_model);
    read("normalizer", read_normalizer);
    read("pre_tokenizer", read_pre_tokenizer);
    read("added_tokens", read_added_tokens);
    read("post_processor", read_post_processor);
    return rules;
  });
}

}  // namespace medusa::llm
