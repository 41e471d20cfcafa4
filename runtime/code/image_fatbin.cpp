// A fatbin is a header and a run of entries, each the same code for another GPU or in another form.
#include <lz4.h>
#include <zstd.h>

#include <memory>

#include "runtime/code/image_formats.hpp"
#include "support/error.hpp"

namespace medusa::image_formats {
namespace {

constexpr std::uint16_t ptx_kind = 1;
constexpr std::uint16_t cubin_kind = 2;
constexpr std::uint16_t portable_cubin_kind = 16;  // an ELF file that the driver finishes for its GPU
constexpr std::uint64_t lz4_flag = 0x2000;
constexpr std::uint64_t zstd_flag = 0x8000;
constexpr std::uint64_t largest_entry = 1ULL << 30;
constexpr std::uint64_t largest_sum_of_entries = 8ULL << 30;

struct fatbin_header {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_bytes;
  std::uint64_t payload_bytes;
};

struct entry_header {
  std::uint16_t kind;
  std::uint16_t version;
  std::uint32_t header_bytes;
  std::uint64_t payload_bytes;
  std::uint32_t compressed_bytes;
  std::uint32_t options_offset;
  std::uint32_t code_version;
  std::uint32_t architecture;
  std::uint64_t name;
  std::uint64_t flags;
  std::uint64_t reserved;
  std::uint64_t uncompressed_bytes;
};

struct entry {
  entry_header header;
  std::string_view payload;

  [[nodiscard]] bool is_compressed() const { return (header.flags & (lz4_flag | zstd_flag)) != 0; }
};

std::vector<entry> entries_of(std::string_view fatbin) {
  const checked_bytes bytes("fatbin", fatbin);
  std::vector<entry> entries;
  std::uint64_t offset = bytes.read<fatbin_header>(0, "its header").header_bytes;
  while (offset < fatbin.size()) {
    const auto header = bytes.read<entry_header>(offset, "an entry's header");
    if (header.header_bytes < sizeof header) {
      fail("the fatbin is damaged: the entry at offset {} has a header of {} bytes", offset,
           header.header_bytes);
    }
    entry next{header, bytes.slice(offset + header.header_bytes, header.payload_bytes, "an entry")};
    if (next.is_compressed()) {
      next.payload = checked_bytes("fatbin entry", next.payload)
                         .slice(0, header.compressed_bytes, "its compressed code");
    }
    entries.push_back(next);
    offset += header.header_bytes + header.payload_bytes;
  }
  return entries;
}

// Unpacks one entry at a time into one buffer, within the limits above.
class unpacker {
 public:
  // The result lasts until the next call.
  std::string_view code_of(const entry& packed) {
    if (!packed.is_compressed()) return packed.payload;
    const std::uint64_t size = packed.header.uncompressed_bytes;
    make_room(size, packed.payload.size());
    const std::size_t written = (packed.header.flags & zstd_flag) != 0 ? unpack_zstd(packed.payload, size)
                                                                       : unpack_lz4(packed.payload, size);
    return {buffer_.get(), written};
  }

 private:
  void make_room(std::uint64_t size, std::uint64_t packed_size) {
    if (size > largest_entry || packed_size > largest_entry) {
      fail("a fatbin entry unpacks to {} bytes, and the limit is {} GiB", size, largest_entry >> 30);
    }
    sum_ += size;
    if (sum_ > largest_sum_of_entries) {
      fail("the fatbin unpacks to more than the limit of {} GiB", largest_sum_of_entries >> 30);
    }
    if (size <= capacity_) return;
    // Left uninitialised, so that a false size costs no memory.
    buffer_ = std::make_unique_for_overwrite<char[]>(size);
    capacity_ = size;
  }

  std::size_t unpack_zstd(std::string_view packed, std::size_t size) {
    const std::size_t written = ZSTD_decompress(buffer_.get(), size, packed.data(), packed.size());
    if (ZSTD_isError(written) != 0) fail("a fatbin entry is damaged: zstd: {}", ZSTD_getErrorName(written));
    return written;
  }

  std::size_t unpack_lz4(std::string_view packed, std::size_t size) {
    const int written = LZ4_decompress_safe(packed.data(), buffer_.get(), static_cast<int>(packed.size()),
                                            static_cast<int>(size));
    if (written < 0) fail("a fatbin entry is damaged: LZ4 cannot unpack it");
    return static_cast<std::size_t>(written);
  }

  std::unique_ptr<char[]> buffer_;
  std::uint64_t capacity_ = 0;
  std::uint64_t sum_ = 0;
};

}  // namespace

std::string_view measure_fatbin(const checked_bytes& bytes) {
  const auto header = bytes.read<fatbin_header>(0, "its header");
  if (header.header_bytes < sizeof header) {
    fail("the fatbin is damaged: it has a header of {} bytes", header.header_bytes);
  }
  const std::string_view payload = bytes.slice(header.header_bytes, header.payload_bytes, "its entries");
  return bytes.slice(0, header.header_bytes + payload.size(), "its entries");
}

void check_fatbin_entries(std::string_view fatbin) { entries_of(fatbin); }

void add_fatbin_globals(std::string_view fatbin, name_set& names) {
  const std::vector<entry> entries = entries_of(fatbin);
  unpacker unpack;
  bool any_read = false;
  for (const entry& next : entries) {
    if (next.header.kind == ptx_kind) {
      add_ptx_globals(measure_ptx(unpack.code_of(next)), names);
      any_read = true;
    } else if (next.header.kind == cubin_kind || next.header.kind == portable_cubin_kind) {
      add_cubin_globals(unpack.code_of(next), names);
      any_read = true;
    }
  }
  // An empty answer would claim that there are no variables.
  if (!any_read && !entries.empty()) {
    fail(
        "the fatbin has neither PTX nor a cubin, so its variables cannot be listed (its first entry has kind "
        "{})",
        entries.front().header.kind);
  }
}

}  // namespace medusa::image_formats
