#include "tests/interpose/shared_library.hpp"

#include <elf.h>

#include <vector>

#include "support/file.hpp"

namespace medusa::testing {
namespace {

template <typename Record>
std::vector<Record> records(const file& library, std::uint64_t offset, std::uint64_t bytes) {
  std::vector<Record> result(bytes / sizeof(Record));
  library.read_at(offset, bytes).copy(reinterpret_cast<char*>(result.data()), result.size() * sizeof(Record));
  return result;
}

}  // namespace

shared_library::shared_library(const std::string& path) {
  const file library = file::open_regular(path);
  const Elf64_Ehdr header = records<Elf64_Ehdr>(library, 0, sizeof(Elf64_Ehdr)).front();
  const auto sections = records<Elf64_Shdr>(library, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type == SHT_INIT_ARRAY) constructors += section.sh_size / sizeof(void*);
    if (section.sh_type != SHT_DYNSYM && section.sh_type != SHT_SYMTAB && section.sh_type != SHT_DYNAMIC)
      continue;
    const Elf64_Shdr& strings = sections.at(section.sh_link);
    const std::string names = library.read_at(strings.sh_offset, strings.sh_size);
    if (section.sh_type == SHT_DYNAMIC) {
      for (const Elf64_Dyn& entry : records<Elf64_Dyn>(library, section.sh_offset, section.sh_size)) {
        if (entry.d_tag == DT_NEEDED) needed.insert(&names.at(entry.d_un.d_val));
      }
      continue;
    }
    for (const Elf64_Sym& symbol : records<Elf64_Sym>(library, section.sh_offset, section.sh_size)) {
      if (ELF64_ST_BIND(symbol.st_info) == STB_LOCAL) {
        locals.insert(&names.at(symbol.st_name));
      } else if (section.sh_type == SHT_DYNSYM) {
        (symbol.st_shndx == SHN_UNDEF ? imports : exports).insert(&names.at(symbol.st_name));
      }
    }
  }
}

}  // namespace medusa::testing
