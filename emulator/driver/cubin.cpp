#include "emulator/driver/cubin.hpp"

#include <elf.h>

#include <algorithm>
#include <cstring>

#include "emulator/driver/errors.hpp"

namespace medusa::emulator {
namespace {

constexpr unsigned kernel_flag = 0x10;  // in a symbol's st_other

std::string_view part(std::string_view bytes, std::uint64_t offset, std::uint64_t size) {
  require(offset <= bytes.size() && size <= bytes.size() - offset, "the cubin is damaged",
          CUDA_ERROR_INVALID_IMAGE);
  return bytes.substr(offset, size);
}

template <class T>
T read(std::string_view bytes, std::uint64_t offset) {
  T value;
  std::ranges::copy(part(bytes, offset, sizeof value), reinterpret_cast<char*>(&value));
  return value;
}

std::string_view name_at(std::string_view names, std::uint64_t offset) {
  const std::string_view rest = part(names, offset, names.size() - offset);
  return rest.substr(0, rest.find('\0'));
}

bool defines_all(const cubin& code) {
  std::vector<std::string_view> present = kernels_in(code.ptx);
  std::ranges::sort(present);
  return std::ranges::all_of(
      code.kernels, [&](std::string_view name) { return std::ranges::binary_search(present, name); });
}

}  // namespace

cubin read_cubin(std::string_view image) {
  const auto header = read<Elf64_Ehdr>(image, 0);
  const std::string_view table = part(image, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  const auto section = [&](std::size_t index) { return read<Elf64_Shdr>(table, index * sizeof(Elf64_Shdr)); };
  const auto contents = [&](const Elf64_Shdr& one) { return part(image, one.sh_offset, one.sh_size); };

  cubin code;
  code.architecture = header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff;
  for (std::size_t index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr current = section(index);
    if (name_at(contents(section(header.e_shstrndx)), current.sh_name) == ".nv_debug_ptx_txt") {
      code.ptx = contents(current);
      std::ranges::replace(code.ptx, '\0', '\n');
    }
    if (current.sh_type != SHT_SYMTAB) continue;
    for (std::uint64_t at = 0; at < current.sh_size; at += sizeof(Elf64_Sym)) {
      const auto symbol = read<Elf64_Sym>(contents(current), at);
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && (symbol.st_other & kernel_flag) != 0)
        code.kernels.emplace_back(name_at(contents(section(current.sh_link)), symbol.st_name));
    }
  }
  if (code.ptx.find(".version") == std::string::npos || !defines_all(code)) code.ptx.clear();
  return code;
}

std::vector<std::string_view> kernels_in(std::string_view ptx) {
  constexpr std::string_view directive = ".entry";
  std::vector<std::string_view> names;
  while (const void* found = memmem(ptx.data(), ptx.size(), directive.data(), directive.size())) {
    ptx.remove_prefix(static_cast<const char*>(found) - ptx.data() + directive.size());
    const std::size_t begin = ptx.find_first_not_of(" \t\r\n");
    if (begin == 0 || begin == std::string_view::npos) continue;
    names.push_back(ptx.substr(begin, ptx.find_first_of("({ \t\r\n", begin) - begin));
  }
  return names;
}

}  // namespace medusa::emulator
