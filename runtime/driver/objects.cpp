#include "runtime/driver/objects.hpp"

#include <link.h>
#include <sys/stat.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <span>

#include "runtime/driver/driver.hpp"
#include "support/file.hpp"

namespace medusa {
namespace {

// Not in /proc/self, which shows no program once the main thread has ended.
constexpr const char* own_file = "/proc/thread-self/exe";

// Stops when `visit` returns true.
template <typename Visit>
void for_each_object(Visit visit) {
  dl_iterate_phdr([](dl_phdr_info* object, std::size_t,
                     void* data) -> int { return (*static_cast<Visit*>(data))(*object); },
                  &visit);
}

std::span<const Elf64_Phdr> segments(const dl_phdr_info& object) {
  return {object.dlpi_phdr, object.dlpi_phnum};
}

std::string path_of(const dl_phdr_info& object) {
  return *object.dlpi_name == 0 ? program_path() : object.dlpi_name;
}

std::string build_id_in(std::string_view notes, std::uint64_t alignment) {
  alignment = alignment == 8 ? 8 : 4;
  while (notes.size() >= sizeof(Elf64_Nhdr)) {
    Elf64_Nhdr note;
    std::memcpy(&note, notes.data(), sizeof note);
    const std::uint64_t start = round_up(sizeof note + note.n_namesz, alignment);
    if (start + note.n_descsz > notes.size()) break;
    if (note.n_type == NT_GNU_BUILD_ID && notes.substr(sizeof note).starts_with("GNU")) {
      std::string id = "build-id ";
      for (const unsigned char byte : notes.substr(start, note.n_descsz)) id += fmt::format("{:02x}", byte);
      return id;
    }
    notes.remove_prefix(std::min(notes.size(), round_up(start + note.n_descsz, alignment)));
  }
  return "";
}

std::string stored_build_id(const file& source) {
  const range whole{0, source.size()};
  Elf64_Ehdr header;
  if (whole.size < sizeof header) return "";
  std::memcpy(&header, source.read_at(0, sizeof header).data(), sizeof header);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_X86_64) return "";
  if (!whole.holds(range{header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr)})) return "";
  for (std::size_t i = 0; i < header.e_phnum; ++i) {
    Elf64_Phdr segment;
    std::memcpy(&segment, source.read_at(header.e_phoff + i * sizeof segment, sizeof segment).data(),
                sizeof segment);
    if (segment.p_type != PT_NOTE || !whole.holds(range{segment.p_offset, segment.p_filesz})) continue;
    std::string id = build_id_in(source.read_at(segment.p_offset, segment.p_filesz), segment.p_align);
    if (!id.empty()) return id;
  }
  return "";
}

constexpr std::string_view by_contents = "contents ";

std::string digest_file(const file& source) {
  constexpr std::uint64_t piece = 1 << 20;
  digest contents;
  for (std::uint64_t offset = 0, size = source.size(); offset < size; offset += piece) {
    contents = chain(contents, source.read_at(offset, std::min(piece, size - offset)));
  }
  return std::string(by_contents) + contents.hex();
}

// A shared object can be gigabytes long, so it is read once. A thread that asks meanwhile waits for the
// result.
std::string contents_id(const file& source) {
  struct known_files {
    std::mutex mutex;
    std::map<std::array<std::int64_t, 5>, std::string> ids;
  };
  static known_files& known = *new known_files();
  struct stat status{};
  if (fstat(source.number(), &status) != 0) return digest_file(source);
  const std::lock_guard lock(known.mutex);
  std::string& id =
      known.ids[{static_cast<std::int64_t>(status.st_dev), static_cast<std::int64_t>(status.st_ino),
                 status.st_size, status.st_ctim.tv_sec, status.st_ctim.tv_nsec}];
  if (id.empty()) id = digest_file(source);
  return id;
}

}  // namespace

std::optional<loaded_object> object_at(const void* address) {
  std::optional<loaded_object> found;
  for_each_object([&](const dl_phdr_info& object) {
    for (const Elf64_Phdr& segment : segments(object)) {
      const range addresses{object.dlpi_addr + segment.p_vaddr, segment.p_memsz};
      if (segment.p_type == PT_LOAD && addresses.holds(address_of(address))) {
        found = {path_of(object), object.dlpi_addr, (segment.p_flags & PF_W) != 0};
      }
    }
    return found.has_value();
  });
  return found;
}

std::vector<std::string> loaded_object_paths() {
  std::vector<std::string> paths;
  for_each_object([&](const dl_phdr_info& object) {
    paths.push_back(path_of(object));
    return false;
  });
  return paths;
}

// Every allocation needs this, so the link is read once. The string is never destroyed, because other threads
// may ask during exit.
std::string program_path() {
  static const std::string& known = *[] {
    std::error_code failure;
    const std::filesystem::path path = std::filesystem::read_symlink(own_file, failure);
    return new std::string(failure ? own_file : path.string());
  }();
  return known;
}

std::string file_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

std::string loaded_build_id(const std::string& path) {
  std::string id;
  for_each_object([&](const dl_phdr_info& object) {
    if (path_of(object) != path) return false;
    for (const Elf64_Phdr& segment : segments(object)) {
      if (segment.p_type != PT_NOTE || !id.empty()) continue;
      const auto* notes = static_cast<const char*>(pointer_to(object.dlpi_addr + segment.p_vaddr));
      id = build_id_in({notes, segment.p_memsz}, segment.p_align);
    }
    return true;
  });
  return id;
}

// The file may have been replaced since it was loaded, so memory is asked first.
std::string file_id(const std::string& path) {
  if (std::string id = loaded_build_id(path); !id.empty()) return id;
  const file source = file::open_regular(path == program_path() ? own_file : path);
  if (std::string id = stored_build_id(source); !id.empty()) return id;
  // A small file is read again, since a write in the same tick of the clock would not show in its times.
  return source.size() < (16 << 20) ? digest_file(source) : contents_id(source);
}

bool is_known_by_contents(const file_record& recorded) { return recorded.id.starts_with(by_contents); }

void identify_early(const file_record& recorded) noexcept {
  try {
    for (const std::string& path : loaded_object_paths()) {
      if (file_name(path) == file_name(recorded.path)) static_cast<void>(file_id(path));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the stage meets the same failure
  }
}

file_record describe_file(const std::string& path) {
  const std::filesystem::path whole = std::filesystem::absolute(path).lexically_normal();
  const std::filesystem::path folder = std::filesystem::path(program_path()).parent_path();
  return {file_id(path), path, whole.lexically_relative(folder)};
}

}  // namespace medusa
