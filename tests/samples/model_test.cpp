// The sample engine's file readers and tokenizer.
#include "samples/llm/model/model.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "tests/samples/model_folder.hpp"

namespace medusa::testing {
namespace {

using namespace llm;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

template <typename Work>
std::string error_of(const Work& work) {
  try {
    std::ignore = work();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "no error";
}

json patched(json base, const char* patch) {
  base.merge_patch(parse_object(patch));
  return base;
}

model_config config_from(const std::string& text) {
  const temporary_folder folder;
  write_file(folder / "config.json", text);
  return read_config(folder.path());
}

model_config config_with(const char* patch) {
  return config_from(patched(small_config("llama"), patch).dump());
}

tokenizer tokenizer_from(const json& file) {
  const temporary_folder folder;
  write_file(folder / "tokenizer.json", file.dump());
  return open_tokenizer(folder.path());
}

TEST(config, fills_in_what_transformers_leaves_out) {
  const model_config config =
      config_with(R"({"hidden_size": 96, "head_dim": null, "num_key_value_heads": null, "eos_token_id": 2})");
  EXPECT_EQ(config.head_size, 16);
  EXPECT_EQ(config.kv_heads, 6);
  EXPECT_EQ(config.rope_theta, 10000);
  EXPECT_THAT(config.end_tokens, ElementsAre(2));
}

TEST(config, reads_rope_in_the_old_and_the_new_spelling) {
  EXPECT_EQ(config_with(R"({"rope_theta": 1e5})").rope_theta, 1e5);
  EXPECT_EQ(config_with(R"({"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}})").rope_theta,
            1e5);
}

TEST(config, llama3_scaling_slows_only_low_frequencies) {
  const model_config plain = config_with("{}");
  const model_config scaled = config_with(R"({"rope_scaling": {"rope_type": "llama3", "factor": 8,
      "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}})");
  const std::vector<float> before = rotation_table(plain, 2);
  const std::vector<float> after = rotation_table(scaled, 2);
  EXPECT_FLOAT_EQ(after[24 + 1], std::sin(1.0F));
  EXPECT_NEAR(after.back() / before.back(), 0.125, 1e-6);
}

TEST(config, end_tokens_of_the_generation_config_win) {
  const model_folder folder(patched(small_config("llama"), R"({"eos_token_id": 2})"));
  folder.write("generation_config.json", {{"eos_token_id", {7, 9}}});
  EXPECT_THAT(read_config(folder.path()).end_tokens, ElementsAre(7, 9));
}

TEST(config, may_be_saved_on_windows) {
  EXPECT_EQ(config_from("\xef\xbb\xbf" + small_config("llama").dump() + "\r\n").width, 40);
}

TEST(config, errors_name_the_cause) {
  for (const auto& [patch, cause] : std::vector<std::pair<const char*, const char*>>{
           {R"({"model_type": "gpt2"})", "model_type \"gpt2\" is not implemented"},
           {R"({"hidden_size": null})", "\"hidden_size\" is missing"},
           {R"({"hidden_size": "40"})", "\"hidden_size\" must be a whole number"},
           {R"({"hidden_size": 44})", "multiple of 8"},
           {R"({"num_key_value_heads": 4})", "not a multiple of num_key_value_heads"},
           {R"({"rope_scaling": {"type": "yarn"}})", "rope type \"yarn\""},
           {R"({"quantization_config": {"bits": 4}})", "quantization_config"}}) {
    const char* change = patch;
    EXPECT_THAT(error_of([&] { return config_with(change); }), HasSubstr(cause));
  }
  EXPECT_THAT(error_of([] { return config_from("{\"a\":"); }), HasSubstr("config.json: not valid JSON"));
  EXPECT_THAT(error_of([] { return config_from("version https://git-lfs.x"); }), HasSubstr("Git LFS"));
}

TEST(shards, kv_heads_are_copied_when_there_are_fewer_than_ranks) {
  const model_config config = tiny_config({});
  for (int rank = 0; rank < 8; ++rank) {
    const model_shard shard = shard_of(config, rank, 8);
    EXPECT_EQ(shard.first_head, rank);
    EXPECT_EQ(shard.first_kv_head, rank / 4);
    EXPECT_EQ(shard.kv_heads, 1);
  }
  EXPECT_THAT(error_of([&] { return shard_of(config, 0, 3); }), HasSubstr("among 3 ranks"));
}

TEST(numbers, half_precision_edge_values) {
  const std::string bytes("\x01\x00\xff\x7b\x00\xfc\x00\xc0", 8);
  EXPECT_THAT(to_floats(bytes, number_format::fp16), ElementsAre(0x1p-24F, 65504, -INFINITY, -2));
}

TEST(safetensors, reads_shards_of_each_format) {
  const temporary_folder folder;
  const test_tensor tensor = {{2, 2}, {1.5, -2, 0, 0.125}};
  json index;
  for (const number_format format : {number_format::bf16, number_format::fp16, number_format::fp32}) {
    write_file(folder / name_of(format), safetensors_file({{name_of(format), tensor}}, format));
    index["weight_map"][name_of(format)] = name_of(format);
  }
  write_file(folder / "model.safetensors.index.json", index.dump());
  const auto weights = open_safetensors(folder.path());
  for (const char* name : {"bf16", "fp16", "fp32"}) {
    std::string storage;
    const number_format format = weights->format_of({name, 2, 2});
    EXPECT_STREQ(name_of(format), name);
    EXPECT_EQ(to_floats(weights->read({name, 2, 2}, storage), format), tensor.numbers);
  }
  EXPECT_THAT(error_of([&] { return weights->format_of({"fp16", 4}); }), HasSubstr("its shape is [2, 2]"));
  EXPECT_THAT(error_of([&] { return weights->format_of({"other", 4}); }), HasSubstr("other: it is missing"));
}

TEST(safetensors, every_truncation_is_refused) {
  const temporary_folder folder;
  const std::string whole = safetensors_file({{"t", {{3}, {1, 2, 3}}}}, number_format::fp32);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    write_file(folder / "model.safetensors", whole.substr(0, size));
    EXPECT_THAT(error_of([&] { return open_safetensors(folder.path()); }), HasSubstr("model.safetensors: "));
  }
}

TEST(safetensors, an_index_names_only_files_beside_it) {
  const temporary_folder folder;
  write_file(folder / "model.safetensors.index.json", R"({"weight_map": {"t": "../other"}})");
  EXPECT_THAT(error_of([&] { return open_safetensors(folder.path()); }), HasSubstr("in the model's folder"));
}

TEST(tokenizer, merges_by_priority_then_from_the_left) {
  const tokenizer words = tokenizer_from(small_tokenizer({{"b", "c"}, {"a", "b"}, {"a", "a"}, {"a", "bc"}}));
  EXPECT_THAT(words.encode("abc"), ElementsAre(259));
  EXPECT_THAT(words.encode("abd"), ElementsAre(257, 'd'));
  EXPECT_THAT(words.encode("aaa"), ElementsAre(258, 'a'));
}

TEST(tokenizer, merges_stay_within_words) {
  const json file = small_tokenizer({{"a", "Ġ"}, {"Ġ", "b"}, {"1", "2"}});
  EXPECT_THAT(tokenizer_from(file).encode("a b12"), ElementsAre('a', 257, 258));
  const json digits = patched(file, R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
      {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel"}]}})");
  EXPECT_THAT(tokenizer_from(digits).encode("a b12"), ElementsAre('a', 257, '1', '2'));
}

TEST(tokenizer, reads_merges_written_as_strings) {
  const json file = patched(small_tokenizer({{"a", "b"}}), R"({"model": {"merges": ["a b"]}})");
  EXPECT_THAT(tokenizer_from(file).encode("ab"), ElementsAre(256));
}

TEST(tokenizer, normalizes_and_adds_the_template) {
  const tokenizer words = tokenizer_from(patched(small_tokenizer(), R"({"normalizer": {"type": "NFC"},
      "post_processor": {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [256]}},
                         "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}]}})"));
  EXPECT_THAT(words.encode("e\u0301"), ElementsAre(256, 0xc3, 0xa9));
}

TEST(tokenizer, chat_markers_are_single_tokens_that_print_nothing) {
  const tokenizer words = tokenizer_from(small_tokenizer());
  EXPECT_THAT(words.encode("a<|im_end|>b"), ElementsAre('a', 257, 'b'));
  EXPECT_EQ(words.decode(words.encode_chat("hi")), "user\nhi\nassistant\n");
  EXPECT_THAT(error_of([] { return open_tokenizer("").encode_chat("hi"); }), HasSubstr("ChatML"));
}

TEST(tokenizer, decoding_undoes_encoding) {
  const tokenizer words = tokenizer_from(small_tokenizer({{"a", "a"}, {"Ġ", "aa"}, {"Ã", "©"}, {"Ċ", "Ċ"}}));
  const std::vector<std::string> pieces = {"a",  " ", "\n", "é",  "語",
                                           "🙂", "7", "'s", "<|", std::string(1, '\0')};
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 300; ++round) {
    std::string text;
    while (random() % 16 != 0) text += pieces[random() % pieces.size()];
    EXPECT_EQ(words.decode(words.encode(text)), text);
  }
}

TEST(tokenizer, errors_name_the_cause) {
  const auto error_with = [](const char* patch) {
    return error_of([&] { return tokenizer_from(patched(small_tokenizer(), patch)); });
  };
  EXPECT_THAT(error_with(R"({"model": {"type": "Unigram"}})"), HasSubstr("Unigram is not implemented"));
  EXPECT_THAT(error_with(R"({"model": {"byte_fallback": true}})"), HasSubstr("SentencePiece"));
  EXPECT_THAT(error_with(R"({"model": {"merges": ["a b"]}})"), HasSubstr("not in vocab"));
  EXPECT_THAT(error_of([] { return open_tokenizer("").encode("\xff"); }), HasSubstr("not valid UTF-8"));
}

TEST(utf8_stream, holds_back_parts_and_replaces_what_is_broken) {
  utf8_stream stream;
  EXPECT_EQ(stream.add("a\xf0\x9f"), "a");
  EXPECT_EQ(stream.add("\x99\x82"), "🙂");
  EXPECT_EQ(stream.add("\xe8z\x80\xc3"), "\ufffdz\ufffd");
  EXPECT_EQ(stream.finish(), "\ufffd");
}

}  // namespace
}  // namespace medusa::testing
