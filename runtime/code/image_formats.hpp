// The three formats behind runtime/code/image.hpp. Every function throws for damaged bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace medusa::image_formats {

inline constexpr std::string_view fatbin_magic = "\x50\xed\x55\xba";
inline constexpr std::string_view cubin_magic = "\177ELF";

// Bytes whose every read is checked against a limit.
class checked_bytes {
 public:
  checked_bytes(const char* format, std::string_view bytes)
      : format_(format), data_(bytes.data()), limit_(bytes.size()) {}
  // For an image of which only the start is known.
  checked_bytes(const char* format, const char* start) : format_(format), data_(start), limit_(1ULL << 40) {}

  // `what` names the bytes in the error.
  [[nodiscard]] std::string_view slice(std::uint64_t offset, std::uint64_t size, const char* what) const;

  template <typename Record>
  [[nodiscard]] Record read(std::uint64_t offset, const char* what) const {
    Record record{};
    slice(offset, sizeof record, what).copy(reinterpret_cast<char*>(&record), sizeof record);
    return record;
  }

 private:
  const char* format_;
  const char* data_;
  std::uint64_t limit_;
};

class name_set {
 public:
  void add(std::string_view name);
  [[nodiscard]] std::vector<std::string> sorted() const { return {names_.begin(), names_.end()}; }

 private:
  std::set<std::string, std::less<>> names_;
  std::uint64_t bytes_seen_ = 0;
};

// Reads only the first header, so that the pages of a large shared object stay on disk.
[[nodiscard]] std::string_view measure_fatbin(const checked_bytes& bytes);
void check_fatbin_entries(std::string_view fatbin);
void add_fatbin_globals(std::string_view fatbin, name_set& names);

[[nodiscard]] std::string_view measure_cubin(const checked_bytes& bytes);
void add_cubin_globals(std::string_view cubin, name_set& names);

// Returns the text up to its first zero byte.
[[nodiscard]] std::string_view measure_ptx(std::string_view bytes);
void add_ptx_globals(std::string_view ptx, name_set& names);

}  // namespace medusa::image_formats
