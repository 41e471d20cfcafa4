#include "evaluation/input/text.hpp"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <optional>

#include "support/error.hpp"
#include "support/file.hpp"

namespace medusa::eval {
namespace {

constexpr std::size_t none = std::string_view::npos;

std::optional<std::string> to_utf8(std::string bytes, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (converter == reinterpret_cast<iconv_t>(-1)) return std::nullopt;
  std::string text(bytes.size() * 3, '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return unread == 0 ? std::optional(text) : std::nullopt;
}

std::optional<std::string> decoded(const std::string& bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) return to_utf8(bytes, "UTF-16");
  if (bytes.size() > 1 && bytes[1] == '\0') return to_utf8(bytes, "UTF-16LE");
  if (std::optional<std::string> text = to_utf8(bytes, "UTF-8")) return text;
  return to_utf8(bytes, "WINDOWS-1252");
}

}  // namespace

std::string read_text(const std::string& path) {
  const std::optional<std::string> text = decoded(read_whole_file(path));
  if (!text || text->find('\0') != none) fail("{} is not a text file: save it as CSV", path);
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> replacements{{{"\r\r\n", "\n"},
                                                                                       {"\r\n", "\n"},
                                                                                       {"\r", "\n"},
                                                                                       {"\ufeff", ""},
                                                                                       {"\u00a0", " "},
                                                                                       {"\u202f", " "},
                                                                                       {"\u200b", ""}}};
  std::string clean;
  clean.reserve(text->size());
  for (std::string_view rest = *text; !rest.empty();) {
    const bool is_plain = rest.front() != '\r' && static_cast<unsigned char>(rest.front()) < 0x80;
    const auto* found =
        is_plain ? replacements.end() : std::ranges::find_if(replacements, [&](const auto& each) {
          return rest.starts_with(each.first);
        });
    clean += found == replacements.end() ? rest.substr(0, 1) : found->second;
    rest.remove_prefix(found == replacements.end() ? 1 : found->first.size());
  }
  return clean;
}

std::string_view trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t");
  return first == none ? "" : text.substr(first, text.find_last_not_of(" \t") + 1 - first);
}

std::string plain_name(std::string_view name) {
  std::string plain;
  for (std::size_t i = 0; i < name.size(); ++i) {
    const std::string_view rest = name.substr(i);
    auto each = static_cast<unsigned char>(name[i]);
    if (rest.starts_with("\xe2\x80")) {  // typographic spaces, dashes and quotation marks
      each = ' ';
      i += 2;
    } else if (rest >= "\uff01" && rest < "\uff5f" && rest.size() >= 3) {  // the full-width forms of ASCII
      each = static_cast<unsigned char>(' ' + (rest[1] & 1) * 64 + (rest[2] & 63));
      i += 2;
    }
    if (each >= 0x80 || std::isalnum(each) != 0) plain += static_cast<char>(std::tolower(each));
  }
  return plain;
}

}  // namespace medusa::eval
