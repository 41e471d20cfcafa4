#include "cli/self_test/redaction.hpp"

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>

#include "cli/installation.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

// A part of this length is replaced even inside a longer word. Shorter ones occur there by chance.
constexpr std::size_t distinctive_length = 8;
constexpr std::size_t shortest_value = 3;

bool is_in_word(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

bool stands_at(const std::string& text, std::size_t place, const std::string& part) {
  if (strncasecmp(&text[place], part.c_str(), part.size()) != 0) return false;
  const bool joins_before = place != 0 && is_in_word(text[place - 1]) && is_in_word(part.front());
  const bool joins_after = is_in_word(text[place + part.size()]) && is_in_word(part.back());
  return part.size() >= distinctive_length || !(joins_before || joins_after);
}

// Replaces each run of characters between spaces that names a path, or an address if those are hidden.
std::string without_paths(const std::string& text, bool hides_addresses) {
  std::string result;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(' ', start), text.size());
    const std::string word = text.substr(start, end - start);
    const bool is_path = word.find('/') != std::string::npos || word.find("<path>") != std::string::npos;
    const bool is_address = hides_addresses && word.find("0x") != std::string::npos;
    result += start == 0 ? "" : " ";
    result += is_path ? "<path>" : is_address ? "<address>" : word;
    start = end + 1;
  }
  return result;
}

}  // namespace

// Messages show the address range in other forms than its variables give it in.
redactor::redactor()
    : hides_addresses_(!settings::text(settings::range_base).empty() ||
                       !settings::text(settings::range_size).empty()) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string host_name = host.data();
  replacements_ = {{host_name, "<host>"}, {host_name.substr(0, host_name.find('.')), "<host>"}};
  if (const passwd* user = getpwuid(geteuid())) replacements_.emplace_back(user->pw_name, "<user>");
  // These may hold spaces, at which any other path is taken to end.
  std::error_code ignored;
  for (const auto& folder :
       {std::filesystem::path(program_folder()).parent_path(), std::filesystem::current_path(ignored)})
    replacements_.emplace_back(printable(folder.string()), "<path>");
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string whole = *entry;
    add_variable(whole.substr(whole.find('=') + 1));
  }
  std::erase_if(replacements_, [](const auto& one) { return one.first.empty() || one.first == "/"; });
  std::ranges::sort(replacements_, std::greater(), [](const auto& one) { return one.first.size(); });
}

void redactor::add_variable(const std::string& value) {
  const auto add = [&](const std::string& part) {
    if (part.size() >= shortest_value)
      replacements_.emplace_back(printable(part), part.find('/') != std::string::npos ? "<path>" : "<value>");
  };
  replacements_.emplace_back(in_quotes(value), "<value>");
  add(value);
  // The loader's messages name single entries of a list of paths.
  for (std::size_t start = 0; value.find(':') != std::string::npos && start < value.size();) {
    const std::size_t end = std::min(value.find(':', start), value.size());
    add(value.substr(start, end - start));
    start = end + 1;
  }
}

std::string redactor::operator()(std::string text) const {
  text = printable(text);
  std::string result;
  for (std::size_t place = 0; place < text.size();) {
    const auto found = std::ranges::find_if(
        replacements_, [&](const auto& one) { return stands_at(text, place, one.first); });
    if (found == replacements_.end()) {
      result += text[place++];
    } else {
      result += found->second;
      place += found->first.size();
    }
  }
  return without_paths(result, hides_addresses_);
}

}  // namespace medusa::cli
