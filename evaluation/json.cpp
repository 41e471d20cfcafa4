#include "evaluation/json.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "support/error.hpp"

namespace medusa::eval {

using json = nlohmann::json;

struct json_document::tree {
  json root;

  [[nodiscard]] const json* find(const std::string& pointer) const {
    const json::json_pointer place(pointer);
    return root.contains(place) && !root.at(place).is_null() ? &root.at(place) : nullptr;
  }
};

json_document::json_document(std::string_view text) {
  static constexpr int deepest = 64;  // the JSON library's dump() recurses, and could overflow the stack
  const auto limit_depth = [](int depth, json::parse_event_t, json&) {
    if (depth > deepest) fail("the JSON is nested more than {} deep", deepest);
    return true;
  };
  try {
    tree_ = std::make_shared<tree>(tree{json::parse(text.begin(), text.end(), limit_depth,
                                                    /*allow_exceptions=*/true, /*ignore_comments=*/true)});
  } catch (const json::exception& problem) {
    const std::string_view message = problem.what();
    fail("not JSON: {}", message.substr(message.find("] ") + 2));
  }
  if (!tree_->root.is_object()) fail("the JSON is not an object");
}

bool json_document::has(const std::string& pointer) const { return tree_->find(pointer) != nullptr; }

bool json_document::is_text(const std::string& pointer) const {
  const json* value = tree_->find(pointer);
  return value != nullptr && value->is_string();
}

std::optional<double> json_document::number(const std::string& pointer) const {
  const json* value = tree_->find(pointer);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number()) fail("{} must be a number", pointer);
  return value->get<double>();
}

std::optional<std::string> json_document::text(const std::string& pointer) const {
  const json* value = tree_->find(pointer);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) fail("{} must be a string", pointer);
  return value->get<std::string>();
}

std::size_t json_document::list_size(const std::string& pointer) const {
  const json* value = tree_->find(pointer);
  if (value != nullptr && !value->is_array()) fail("{} must be a list", pointer);
  return value == nullptr ? 0 : value->size();
}

std::string json_document::dump(const std::string& pointer) const {
  const json* value = tree_->find(pointer);
  return value == nullptr ? "" : value->dump();
}

std::string json_string(std::string_view text) {
  std::string safe;
  for (const char each : json(text).dump(-1, ' ', true, json::error_handler_t::replace)) {
    safe += each == '<' ? std::string_view("\\u003c") : std::string_view(&each, 1);
  }
  return safe;
}

std::string json_number(std::optional<double> number) {
  return number && std::isfinite(*number) ? fmt::format("{:.12g}", *number) : "null";
}

std::string json_list(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "" : ", ") + item;
  return '[' + text + ']';
}

std::string json_object(const json_fields& fields, std::string_view separator) {
  std::string text;
  for (const auto& [key, value] : fields) {
    text += fmt::format("{}{}: {}", text.empty() ? "" : separator, json_string(key), value);
  }
  return '{' + text + '}';
}

}  // namespace medusa::eval
