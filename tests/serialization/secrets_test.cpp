#include "serialization/secrets.hpp"

#include <gtest/gtest.h>

namespace medusa {
namespace {

// Returns the arguments, with "?" for each that is hidden.
std::string shown(const std::vector<std::string>& arguments) {
  config_record config{.from_arguments = true};
  for (const std::string& one : arguments)
    config.entries.push_back({std::to_string(config.entries.size()), one});
  config = without_secrets(config);
  EXPECT_EQ(without_secrets(config).entries, config.entries);
  std::string text;
  for (const config_entry& one : config.entries)
    text += (one.value.starts_with("digest ") ? "?" : one.value) + ' ';
  return text;
}

std::string value_of(const std::string& key, const std::string& value) {
  return without_secrets({.entries = {{key, value}}}).entries.front().value;
}

TEST(secrets, arguments_are_hidden_by_their_flags_and_their_forms) {
  EXPECT_EQ(shown({"--api-key", "one", "two", "--max-tokens", "8"}), "--api-key ? ? --max-tokens 8 ");
  EXPECT_EQ(shown({"--hf-token=one", "model", "--size=2"}), "? model --size=2 ");
  EXPECT_EQ(shown({"-password", "one", "-v"}), "-password ? -v ");
  EXPECT_EQ(shown({R"({"threads": 4, "aws_secret_access_key": "one"})", R"({"threads": 4})"}),
            R"(? {"threads": 4} )");
  EXPECT_EQ(shown({"s3://me:one@bucket/a", "https://host/a?x=1&token=one", "https://host/a@main"}),
            "? ? https://host/a@main ");
  EXPECT_EQ(shown({"postgres://me:a/b@host", "me:one@tcp(host)/a", "Cookie: session=one"}), "? ? ? ");
  EXPECT_EQ(shown({"hf_a1B2c3D4e5F6g7H8i9J0kLmN", "Qwen/Qwen3-30B-A3B-Instruct-2507"}),
            "? Qwen/Qwen3-30B-A3B-Instruct-2507 ");
}

TEST(secrets, config_is_hidden_by_its_key_and_still_tells_values_apart) {
  EXPECT_EQ(value_of("num_key_value_heads", "8"), "8");
  EXPECT_EQ(value_of("source", "f5a7e350dedd0349d1db9774539db491"), "f5a7e350dedd0349d1db9774539db491");
  EXPECT_EQ(value_of("watermark.key", "12345").find("12345"), std::string::npos);
  EXPECT_EQ(value_of("watermark.key", "12345"), value_of("watermark.key", "12345"));
  EXPECT_NE(value_of("watermark.key", "12345"), value_of("watermark.key", "12346"));
}

}  // namespace
}  // namespace medusa
