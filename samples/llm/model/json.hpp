// JSON with errors that name the field. A field that is null counts as absent.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace medusa::llm {

using json = nlohmann::json;

[[nodiscard]] json parse_object(std::string_view text);
[[nodiscard]] json read_object(const std::filesystem::path& path);
[[nodiscard]] std::string to_text(const json& value);
[[nodiscard]] std::string excerpt(const json& value);  // short enough for a message

[[nodiscard]] const json& field(const json& object, const char* name);  // null when absent
[[nodiscard]] const json& object_field(const json& object, const char* name);
[[nodiscard]] const json& array_field(const json& object, const char* name);

[[nodiscard]] std::int64_t as_integer(const json& value, std::string_view name, std::int64_t least,
                                      std::int64_t most);

// These throw when the field has another type, or is absent and there is no fallback.
[[nodiscard]] int count_field(const json& object, const char* name, std::optional<int> fallback = {});
[[nodiscard]] double positive_field(const json& object, const char* name,
                                    std::optional<double> fallback = {});
[[nodiscard]] bool flag_field(const json& object, const char* name, bool fallback);
[[nodiscard]] std::string text_field(const json& object, const char* name, const char* fallback = nullptr);

}  // namespace medusa::llm
