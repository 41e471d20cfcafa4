#include "samples/llm/model/text.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <array>
#include <cstdlib>

#include "samples/llm/log.hpp"

namespace medusa::llm {
namespace {

constexpr const char* replacement_character = "\xef\xbf\xbd";

const unsigned char* unsigned_data(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

// Removes the first character and returns it, or -1 if the text does not start with one.
int take_character(std::string_view& text) {
  utf8proc_int32_t character = -1;
  const auto length = utf8proc_iterate(unsigned_data(text), std::ssize(text), &character);
  if (length < 0) return -1;
  text.remove_prefix(length);
  return character;
}

// Printable Latin-1 bytes spell themselves, and the other 68 take the characters from U+0100 on.
struct byte_alphabet {
  std::array<int, 256> character_of{};
  std::array<int, 256 + 68> byte_of{};

  constexpr byte_alphabet() {
    byte_of.fill(-1);
    int next = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
      character_of[byte] = printable ? byte : next++;
      byte_of[character_of[byte]] = byte;
    }
  }
};
constexpr byte_alphabet alphabet;

std::string pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// The second byte's range rules out overlong forms, surrogates and anything above U+10FFFF.
bool continues(std::string_view start, unsigned char byte) {
  const unsigned char lead = start.size() == 1 ? start[0] : 0;
  const int least = lead == 0xe0 ? 0xa0 : (lead == 0xf0 ? 0x90 : 0x80);
  const int most = lead == 0xed ? 0x9f : (lead == 0xf4 ? 0x8f : 0xbf);
  return byte >= least && byte <= most;
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    if (take_character(text) < 0) return false;
  }
  return true;
}

std::string to_nfc(std::string_view text) {
  utf8proc_uint8_t* composed = nullptr;
  const auto length = utf8proc_map(unsigned_data(text), std::ssize(text), &composed,
                                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  if (length < 0) fail("cannot normalize the text: {}", utf8proc_errmsg(length));
  const std::unique_ptr<void, void (*)(void*)> owner(composed, std::free);
  return {composed, composed + length};
}

std::string spell_byte(unsigned char byte) {
  std::array<utf8proc_uint8_t, 4> encoded{};
  return {encoded.data(), encoded.data() + utf8proc_encode_char(alphabet.character_of[byte], encoded.data())};
}

std::string bytes_spelled_by(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const auto character = static_cast<std::size_t>(take_character(rest));
    if (character >= alphabet.byte_of.size() || alphabet.byte_of[character] < 0) return std::string(spelling);
    bytes += static_cast<char>(alphabet.byte_of[character]);
  }
  return bytes;
}

splitter::splitter(const std::string& pattern) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(unsigned_data(pattern), pattern.size(), PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr);
  if (code == nullptr) fail("pattern {} at offset {}: {}", pattern, offset, pcre2_message(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
}

void splitter::split(std::string_view utf8, std::vector<std::string_view>& pieces) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  std::size_t done = 0;
  while (done < utf8.size()) {
    const int result =
        pcre2_match(static_cast<const pcre2_code*>(code_.get()), unsigned_data(utf8), utf8.size(), done,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) fail("cannot split the text: {}", pcre2_message(result));
    const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
    if (range[0] > done) pieces.push_back(utf8.substr(done, range[0] - done));
    pieces.push_back(utf8.substr(range[0], range[1] - range[0]));
    done = range[1];
  }
  if (done < utf8.size()) pieces.push_back(utf8.substr(done));
}

std::string utf8_stream::add(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (!continues(unfinished_, byte)) text += finish();
    if (unfinished_.empty() && byte >= 0x80 && (byte < 0xc2 || byte > 0xf4)) {
      text += replacement_character;
      continue;
    }
    unfinished_ += static_cast<char>(byte);
    if (is_utf8(unfinished_)) text += std::exchange(unfinished_, {});
  }
  return text;
}

std::string utf8_stream::finish() {
  return std::exchange(unfinished_, {}).empty() ? "" : replacement_character;
}

}  // namespace medusa::llm
