// JSON for the evaluation. Only json.cpp includes the JSON library, which is slow to compile.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace medusa::eval {

// Values are named by JSON pointers, such as "/choices/0/text". Null counts as absent.
class json_document {
 public:
  // Throws, with the position, unless `text` is a JSON object.
  explicit json_document(std::string_view text);

  [[nodiscard]] bool has(const std::string& pointer) const;
  [[nodiscard]] bool is_text(const std::string& pointer) const;
  // These three throw if the value has another type.
  [[nodiscard]] std::optional<double> number(const std::string& pointer) const;
  [[nodiscard]] std::optional<std::string> text(const std::string& pointer) const;
  [[nodiscard]] std::size_t list_size(const std::string& pointer) const;
  // The value as JSON; empty if it is absent.
  [[nodiscard]] std::string dump(const std::string& pointer) const;

 private:
  struct tree;
  std::shared_ptr<const tree> tree_;
};

// These return JSON text. The items of a list and the values of an object must be JSON text already. Strings
// are escaped to ASCII with no "<", so that they are safe inside an HTML page.
[[nodiscard]] std::string json_string(std::string_view text);
[[nodiscard]] std::string json_number(std::optional<double> number);
[[nodiscard]] std::string json_list(const std::vector<std::string>& items);
using json_fields = std::vector<std::pair<std::string, std::string>>;
[[nodiscard]] std::string json_object(const json_fields& fields, std::string_view separator = ", ");

}  // namespace medusa::eval
