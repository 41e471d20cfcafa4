#include "cli/plan/file_watch.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <fstream>
#include <sstream>

namespace medusa::cli {
namespace {

// A file up to this size is read whole, however little of it was used.
constexpr std::uint64_t small_file = 1 << 20;
// Touched pages are rounded out to blocks of this size, which is what Linux reads around a page fault.
constexpr std::uint64_t block = 128 << 10;

bool is_on_storage(const std::string& path) {
  constexpr std::array<long, 5> in_memory{TMPFS_MAGIC, PROC_SUPER_MAGIC, SYSFS_MAGIC, CGROUP_SUPER_MAGIC,
                                          CGROUP2_SUPER_MAGIC};
  struct statfs system{};
  return statfs(path.c_str(), &system) == 0 && std::ranges::count(in_memory, system.f_type) == 0;
}

bool is_elf(const std::string& path) {
  std::array<char, 4> magic{};
  std::ifstream(path).read(magic.data(), magic.size());
  return std::string_view(magic.data(), magic.size()) == "\177ELF";
}

// The memory that Linux cannot take back by dropping a file's pages.
std::uint64_t memory_of(pid_t process) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  std::uint64_t total = 0;
  for (std::string word; status >> word;) {
    if (std::uint64_t kibibytes = 0; (word == "RssAnon:" || word == "RssShmem:") && status >> kibibytes)
      total += kibibytes << 10;
  }
  return total;
}

// /proc/PID/pagemap has one word for each page, whose top bit says that the process has touched it.
void add_touched(range_set& touched, int pagemap, range addresses, std::uint64_t offset) {
  static const std::uint64_t page = sysconf(_SC_PAGESIZE);
  std::vector<std::uint64_t> words(std::min<std::uint64_t>(addresses.size / page, 1 << 16));
  for (std::uint64_t done = 0; done < addresses.size;) {
    const std::uint64_t wanted = std::min(words.size(), (addresses.size - done) / page);
    const auto position = static_cast<off_t>((addresses.address + done) / page * sizeof words[0]);
    const ssize_t bytes = pread(pagemap, words.data(), wanted * sizeof words[0], position);
    if (bytes <= 0) return;
    range last;
    for (std::size_t i = 0; i < bytes / sizeof words[0]; ++i, done += page) {
      if (words[i] >> 63 == 0 || last.holds(offset + done)) continue;
      last = {(offset + done) / block * block, block};
      touched.add(last);
    }
  }
}

}  // namespace

file_watch::file_watch(const std::string& folder) : log_(folder + "/opened", O_RDONLY | O_CREAT, 0600) {}

file_watch::used_file& file_watch::entry_for(const std::string& path) {
  const auto [place, is_new] = places_.emplace(path, files_.size());
  if (!is_new) return files_[place->second];
  used_file& added = files_.emplace_back(used_file{path});
  if (struct stat status{};
      stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) && is_on_storage(path))
    added.size = status.st_size;
  added.is_whole = added.size <= small_file;
  added.is_code = !added.is_whole && is_elf(path);
  return added;
}

void file_watch::read_log() {
  const std::string text = std::exchange(unfinished_entry_, {}) + log_.read_to_end();
  std::size_t begin = 0;
  for (std::size_t end = 0; (end = text.find('\0', begin)) != std::string::npos; begin = end + 1) {
    if (end - begin < 2 || text[begin + 1] != '/') continue;
    used_file& used = entry_for(text.substr(begin + 1, end - begin - 1));
    used.was_written |= text[begin] == 'w';
    used.is_whole |= !used.is_code;
  }
  unfinished_entry_ = text.substr(begin);
}

void file_watch::sample_mappings(pid_t process) {
  std::ifstream maps(fmt::format("/proc/{}/maps", process));
  const descriptor pagemap(open(fmt::format("/proc/{}/pagemap", process).c_str(), O_RDONLY | O_CLOEXEC));
  for (std::string line; std::getline(maps, line);) {
    const std::size_t path = line.find(" /");
    if (path == std::string::npos) continue;
    used_file& used = entry_for(line.substr(path + 1));
    if (used.is_whole) continue;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    std::uint64_t offset = 0;
    char dash = 0;
    std::string access;
    if (std::istringstream(line) >> std::hex >> begin >> dash >> end >> access >> offset)
      add_touched(used.touched, pagemap.get(), {begin, end - begin}, offset);
  }
}

void file_watch::sample(const std::function<std::vector<pid_t>()>& processes) {
  const std::clock_t began = std::clock();
  read_log();
  std::uint64_t memory = 0;
  for (const pid_t process : processes()) {
    sample_mappings(process);
    memory += memory_of(process);
  }
  program_memory_ = std::max(program_memory_, memory);
  const std::chrono::microseconds cost((std::clock() - began) * 1'000'000 / CLOCKS_PER_SEC);
  next_sample_ = std::chrono::steady_clock::now() + 20 * cost;
}

files_used file_watch::result() const {
  files_used found{.program_memory = program_memory_};
  for (const used_file& used : files_) {
    found.folders.insert(used.path.substr(0, used.path.rfind('/')));
    if (used.path.ends_with(".py") || used.path.ends_with(".pyc")) found.python_files.insert(used.path);
    if (used.size == 0 || used.was_written) continue;
    read_file_record read{used.path, used.size};
    if (!used.is_whole) read.parts = used.touched.inside({0, used.size});
    if (used.is_whole || !read.parts.empty()) found.reads.push_back(std::move(read));
  }
  return found;
}

}  // namespace medusa::cli
