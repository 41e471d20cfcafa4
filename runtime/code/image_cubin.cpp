// A cubin is a 64-bit ELF file.
#include <elf.h>

#include <algorithm>
#include <cstring>

#include "runtime/code/image_formats.hpp"
#include "support/error.hpp"

namespace medusa::image_formats {
namespace {

constexpr unsigned relocatable_variable_type = STT_LOPROC;

class elf_file {
 public:
  explicit elf_file(const checked_bytes& bytes)
      : bytes_(bytes), header_(bytes.read<Elf64_Ehdr>(0, "its header")), section_count_(header_.e_shnum) {
    if (std::memcmp(header_.e_ident, ELFMAG, SELFMAG) != 0 || header_.e_ident[EI_CLASS] != ELFCLASS64 ||
        header_.e_machine != EM_CUDA) {
      fail("the image is not a cubin: its ELF header is not that of 64-bit CUDA code");
    }
    if (header_.e_shoff == 0 || header_.e_shentsize != sizeof(Elf64_Shdr) ||
        (header_.e_phnum != 0 && header_.e_phentsize != sizeof(Elf64_Phdr))) {
      fail("the cubin is damaged: its header does not describe ELF's tables");
    }
    // Counts that do not fit the header are kept in the first section.
    const auto first = bytes.read<Elf64_Shdr>(header_.e_shoff, "its section table");
    if (section_count_ == 0) section_count_ = static_cast<std::uint32_t>(first.sh_size);
    names_index_ = header_.e_shstrndx == SHN_XINDEX ? first.sh_link : header_.e_shstrndx;
    if (section_count_ == 0) fail("the cubin is damaged: it has no sections");
  }

  [[nodiscard]] std::uint64_t size() const {
    const std::uint64_t tables_end =
        std::max({std::uint64_t{sizeof header_},
                  end_of(header_.e_shoff, section_count_ * sizeof(Elf64_Shdr), "its section table"),
                  end_of(header_.e_phoff, header_.e_phnum * sizeof(Elf64_Phdr), "its segment table")});
    std::uint64_t end = tables_end;
    for (std::uint32_t index = 0; index < section_count_; ++index) {
      const Elf64_Shdr next = section(index);
      // Several of NVIDIA's own types state a size in GPU memory and take no room in the file.
      const bool may_be_empty = next.sh_type >= SHT_LOPROC && next.sh_offset < tables_end;
      if (next.sh_type == SHT_NULL || next.sh_type == SHT_NOBITS || may_be_empty) continue;
      end = std::max(end, end_of(next.sh_offset, next.sh_size, "a section"));
    }
    for (std::uint32_t index = 0; index < header_.e_phnum; ++index) {
      const auto next = bytes_.read<Elf64_Phdr>(header_.e_phoff + index * sizeof(Elf64_Phdr), "a segment");
      end = std::max(end, end_of(next.p_offset, next.p_filesz, "a segment"));
    }
    return end;
  }

  void add_variables(name_set& names) const {
    const Elf64_Shdr table = symbol_table();
    const std::string_view symbols = contents(table);
    const std::string_view symbol_names = contents(section(table.sh_link));
    for (std::size_t offset = 0; offset < symbols.size(); offset += sizeof(Elf64_Sym)) {
      const auto symbol = checked_bytes("cubin's symbol table", symbols).read<Elf64_Sym>(offset, "a symbol");
      if (!is_variable(symbol)) continue;
      const std::size_t end = symbol_names.find('\0', symbol.st_name);
      if (end == std::string_view::npos) fail("the cubin is damaged: a symbol's name is outside its table");
      names.add(symbol_names.substr(symbol.st_name, end - symbol.st_name));
    }
  }

 private:
  [[nodiscard]] std::uint64_t end_of(std::uint64_t offset, std::uint64_t size, const char* what) const {
    return size == 0 ? 0 : offset + bytes_.slice(offset, size, what).size();
  }

  [[nodiscard]] Elf64_Shdr section(std::uint32_t index) const {
    if (index >= section_count_) fail("the cubin is damaged: it has no section {}", index);
    return bytes_.read<Elf64_Shdr>(header_.e_shoff + index * sizeof(Elf64_Shdr), "its section table");
  }

  [[nodiscard]] std::string_view contents(const Elf64_Shdr& header) const {
    return bytes_.slice(header.sh_offset, header.sh_size, "a section");
  }

  [[nodiscard]] Elf64_Shdr symbol_table() const {
    for (std::uint32_t index = 0; index < section_count_; ++index) {
      if (const Elf64_Shdr next = section(index); next.sh_type == SHT_SYMTAB) return next;
    }
    fail("the cubin has no symbol table");
  }

  // A doubtful symbol counts as a variable: a name too many costs one failed lookup, while a missing name
  // loses a value.
  [[nodiscard]] bool is_variable(const Elf64_Sym& symbol) const {
    const unsigned type = ELF64_ST_TYPE(symbol.st_info);
    if ((type != STT_OBJECT && type != relocatable_variable_type) || symbol.st_shndx == SHN_UNDEF)
      return false;
    if (symbol.st_shndx >= SHN_LORESERVE) return true;
    std::string_view home = contents(section(names_index_));
    home.remove_prefix(std::min<std::size_t>(section(symbol.st_shndx).sh_name, home.size()));
    // Constant bank 0 holds a kernel's arguments.
    return !home.starts_with(".nv.shared") && !home.starts_with(".nv_debug.shared") &&
           !home.starts_with(".nv.local") && !home.starts_with(".nv.constant0");
  }

  checked_bytes bytes_;
  Elf64_Ehdr header_;
  std::uint32_t section_count_;
  std::uint32_t names_index_ = 0;
};

}  // namespace

std::string_view measure_cubin(const checked_bytes& bytes) {
  return bytes.slice(0, elf_file(bytes).size(), "its contents");
}

void add_cubin_globals(std::string_view cubin, name_set& names) {
  elf_file({"cubin", cubin}).add_variables(names);
}

}  // namespace medusa::image_formats
