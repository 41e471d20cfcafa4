#include "emulator/driver/image.hpp"

#include <fmt/core.h>
#include <lz4.h>
#include <zstd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>

#include "emulator/driver/errors.hpp"
#include "emulator/driver/physical_memory.hpp"
#include "emulator/driver/settings.hpp"
#include "emulator/driver/substitutes.hpp"

namespace medusa::emulator {
namespace {

constexpr std::string_view wrapper_magic = "\xb1\x43\x62\x46";
constexpr std::string_view fatbin_magic = "\x50\xed\x55\xba";
constexpr std::string_view elf_magic = "\177ELF";
constexpr std::uint16_t ptx_kind = 1;
constexpr std::uint16_t cubin_kind = 2;
constexpr std::uint64_t lz4_flag = 0x2000;
constexpr std::uint64_t zstd_flag = 0x8000;
constexpr std::uint64_t largest_entry = 1 << 30;

struct fatbin_wrapper {
  std::uint32_t magic;
  std::uint32_t version;
  const char* fatbin;
  const char* const* relocatable;  // in version 2, a list that ends in null
};

struct fatbin_header {
  char magic[4];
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

template <class T>
T read(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// Stops at a text's end, which may come before the magic's.
bool starts_with(const char* image, std::string_view magic) {
  return std::strncmp(image, magic.data(), magic.size()) == 0;
}

void require_whole(bool condition) { require(condition, "the fatbin is damaged", CUDA_ERROR_INVALID_IMAGE); }

std::string unpack(const entry_header& entry, const char* payload) {
  std::string text;
  if ((entry.flags & (lz4_flag | zstd_flag)) == 0) {
    text.assign(payload, entry.payload_bytes);
  } else {
    require_whole(entry.compressed_bytes <= entry.payload_bytes && entry.uncompressed_bytes <= largest_entry);
    text.resize(entry.uncompressed_bytes);
    if ((entry.flags & zstd_flag) != 0) {
      require_whole(
          ZSTD_isError(ZSTD_decompress(text.data(), text.size(), payload, entry.compressed_bytes)) == 0);
    } else {
      require_whole(LZ4_decompress_safe(payload, text.data(), static_cast<int>(entry.compressed_bytes),
                                        static_cast<int>(text.size())) >= 0);
    }
  }
  if (entry.kind == ptx_kind) text.resize(std::strlen(text.c_str()));
  return text;
}

// PTX runs on any later device, and machine code on later ones of its major version.
bool suits_device(std::uint16_t kind, unsigned architecture) {
  const auto device = static_cast<unsigned>(settings().architecture);
  return architecture <= device && (kind == ptx_kind || architecture / 10 == device / 10);
}

// The newest entry of that kind which suits the device.
std::optional<std::string> newest_in_fatbin(const char* fatbin, std::uint16_t kind) {
  require_whole(fatbin != nullptr && starts_with(fatbin, fatbin_magic));
  const auto header = read<fatbin_header>(fatbin);
  require_whole(header.header_bytes >= sizeof header);
  entry_header best{};
  const char* best_payload = nullptr;
  for (std::string_view rest(fatbin + header.header_bytes, header.payload_bytes); !rest.empty();) {
    require_whole(rest.size() >= sizeof(entry_header));
    const auto entry = read<entry_header>(&rest.front());
    require_whole(entry.header_bytes >= sizeof entry && entry.header_bytes <= rest.size());
    rest.remove_prefix(entry.header_bytes);
    require_whole(entry.payload_bytes <= rest.size());
    if (entry.kind == kind && entry.architecture >= best.architecture &&
        suits_device(kind, entry.architecture)) {
      best = entry;
      best_payload = rest.data();
    }
    rest.remove_prefix(entry.payload_bytes);
  }
  return best_payload != nullptr ? std::optional(unpack(best, best_payload)) : std::nullopt;
}

[[noreturn]] void refuse(const std::string& detail) {
  fail_aloud(CUDA_ERROR_NO_BINARY_FOR_GPU,
             fmt::format("the image has no PTX for compute_{} or earlier, and machine code is not emulated. "
                         "Compile with -gencode arch=compute_80,code=compute_80. {}",
                         settings().architecture, detail));
}

std::string ptx_for_cubin(std::string_view image) {
  cubin code = read_cubin(image);
  const std::string contents =
      fmt::format("It has {} kernels for sm_{}{}{}", code.kernels.size(), code.architecture,
                  code.kernels.empty() ? "" : ", such as ", code.kernels.empty() ? "" : code.kernels[0]);
  if (!suits_device(cubin_kind, code.architecture)) refuse(contents + ", which this device would not run.");
  if (!code.ptx.empty()) return std::move(code.ptx);
  if (auto text = substitute_ptx(code)) return std::move(*text);
  refuse(contents + "; MEDUSA_EMULATOR_PTX_DIRECTORY can name a folder with their PTX.");
}

std::string ptx_for_fatbin(const char* fatbin, const char* const* relocatable = nullptr) {
  if (auto text = newest_in_fatbin(fatbin, ptx_kind)) return std::move(*text);
  std::vector<std::string> parts;
  for (; relocatable != nullptr && *relocatable != nullptr; ++relocatable) {
    if (auto text = newest_in_fatbin(*relocatable, ptx_kind)) parts.push_back(std::move(*text));
  }
  if (!parts.empty()) return link_ptx(parts);
  if (const auto code = newest_in_fatbin(fatbin, cubin_kind)) return ptx_for_cubin(*code);
  refuse("It has no machine code for this device either.");
}

}  // namespace

std::string extract_ptx(const void* image) {
  const char* bytes = &given(static_cast<const char*>(image));
  if (starts_with(bytes, wrapper_magic)) {
    const auto wrapper = read<fatbin_wrapper>(bytes);
    return ptx_for_fatbin(wrapper.fatbin, wrapper.version == 2 ? wrapper.relocatable : nullptr);
  }
  if (starts_with(bytes, fatbin_magic)) return ptx_for_fatbin(bytes);
  if (starts_with(bytes, elf_magic)) return ptx_for_cubin({bytes, largest_entry});
  std::string text = bytes;
  require(text.find(".version") != std::string::npos, "the image is not a fatbin, a cubin or PTX",
          CUDA_ERROR_INVALID_IMAGE);
  return text;
}

std::string extract_ptx(const std::string& image) {
  require(!image.starts_with(wrapper_magic), "a fatbin wrapper holds pointers", CUDA_ERROR_INVALID_IMAGE);
  if (image.starts_with(elf_magic)) return ptx_for_cubin(image);
  if (image.starts_with(fatbin_magic)) {
    require_whole(image.size() >= sizeof(fatbin_header));
    const auto header = read<fatbin_header>(image.data());
    require_whole(header.header_bytes <= image.size() &&
                  header.payload_bytes <= image.size() - header.header_bytes);
  }
  return extract_ptx(static_cast<const void*>(image.c_str()));
}

std::string read_image_file(const char* path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(&given(path), "rbe"), &std::fclose);
  require(file != nullptr, "cannot open the file", CUDA_ERROR_FILE_NOT_FOUND);
  std::string contents;
  char buffer[1 << 14];
  while (const std::size_t size = std::fread(buffer, 1, sizeof buffer, file.get()))
    contents.append(buffer, size);
  return contents;
}

int toolkit_series(const std::string& ptx) {
  constexpr std::string_view directive = ".version";
  const std::size_t at = ptx.find(directive);
  if (at == std::string::npos) return 0;
  const long major = std::strtol(ptx.c_str() + at + directive.size(), nullptr, 10);
  return static_cast<int>(std::clamp(major, 0L, 99L) + 4) * 1000;
}

std::string link_ptx(const std::vector<std::string>& inputs) {
  std::string linked;
  for (const std::string& input : inputs) {
    const bool first = linked.empty();
    for (std::size_t begin = 0; begin < input.size();) {
      const std::size_t end = std::min(input.find('\n', begin), input.size());
      const std::string_view line = std::string_view(input).substr(begin, end - begin);
      const bool is_header =
          line.starts_with(".version") || line.starts_with(".target") || line.starts_with(".address_size");
      if (first || !is_header) linked.append(line).push_back('\n');
      begin = end + 1;
    }
  }
  return linked;
}

std::string make_fatbin(const std::string& ptx, unsigned architecture) {
  const entry_header entry{.kind = ptx_kind,
                           .version = 0x101,
                           .header_bytes = sizeof(entry_header),
                           .payload_bytes = round_up(ptx.size() + 1, 8),
                           .architecture = architecture,
                           .flags = 0x11};
  fatbin_header header{.version = 1,
                       .header_bytes = sizeof(fatbin_header),
                       .payload_bytes = sizeof entry + entry.payload_bytes};
  fatbin_magic.copy(header.magic, sizeof header.magic);
  std::string image(reinterpret_cast<const char*>(&header), sizeof header);
  image.append(reinterpret_cast<const char*>(&entry), sizeof entry).append(ptx);
  image.resize(sizeof header + header.payload_bytes);
  return image;
}

}  // namespace medusa::emulator
