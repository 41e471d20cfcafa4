// The listing of a folder, from which people decide what to delete.
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <ctime>

#include "cli/inspect.hpp"
#include "cli/output.hpp"
#include "restore/archive/software.hpp"
#include "runtime/driver/objects.hpp"
#include "serialization/archive_folder.hpp"
#include "serialization/unstaged.hpp"
#include "support/sorting.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

void print_row(const char* label, const std::string& text) {
  print_line(fmt::format("  {:<10} {}", label, text));
}

std::string age_text(std::uint64_t unix_time) {
  const std::uint64_t minutes = age_of(unix_time) / 60;
  const std::uint64_t hours = minutes / 60;
  return (hours == 0   ? count_text(minutes, "minute")
          : hours < 48 ? count_text(hours, "hour")
                       : count_text(hours / 24, "day")) +
         " old";
}

std::string words_text(const std::string& packed) {
  word_list words = unpack_words(packed);
  for (std::string& word : words) {
    word = shown_word(word);
    if (word.empty() || word.find_first_of(" \t\n") != std::string::npos) word = fmt::format("'{}'", word);
  }
  return fmt::format("{}", fmt::join(words, " "));
}

// Enough to tell one image's archive from another's. The JSON has all the packages.
std::string software_text(const origin_record& origin) {
  constexpr std::size_t shown_digits = 12;
  word_list parts;
  for (const file_record& folder : origin.needed) {
    for (const auto& [name, version] : packages_of(folder)) {
      if (name == "vllm" || name == "sglang" || name == "torch")
        parts.push_back(fmt::format("{} {}", name, version));
    }
  }
  if (!origin.program.empty())
    parts.push_back("program " + origin.program.substr(origin.program.find(' ') + 1, shown_digits));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string ranks_text(const listed_archive& one) {
  std::vector<std::uint32_t> ranks;
  for (const rank_record& rank : one.index().ranks) ranks.push_back(rank.rank);
  std::string text = fmt::format("{} of {}", fmt::join(ranks, ", "), one.index().ranks.front().world_size);
  if (one.ranks_lacking == 0) return text;
  return fmt::format("{}; the folder lacks {} of that capture", text, count_text(one.ranks_lacking, "rank"));
}

void print_entry(const listed_archive& one) {
  const index_record& index = one.index();
  one.file->check_whole();
  const auto rows = origin_rows(*one.file);
  print_line(fmt::format("{}: {}, {}", file_name(one.file->path()), size_text(one.file->file_size()),
                         age_text(index.created)));
  print_row("GPU", index.ranks.empty() ? "any: it holds a start plan alone" : index.machine.gpu);
  if (!index.ranks.empty()) print_row("driver", index.machine.driver);
  for (const auto& [label, text] : rows) print_row(label, text);
  if (rows.empty()) print_row("command", "not recorded, since an earlier release made it");
  if (!index.ranks.empty() && index.ranks.front().world_size > 1 && !unstaged::is_in(index))
    print_row("ranks", ranks_text(one));
}

}  // namespace

std::uint64_t age_of(std::uint64_t unix_time) {
  const auto now = static_cast<std::uint64_t>(std::time(nullptr));
  return now - std::min(now, unix_time);
}

file_facts facts_of(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) (void)lstat(path.c_str(), &status);
  return {static_cast<std::uint64_t>(status.st_size), static_cast<std::uint64_t>(status.st_mtime)};
}

std::vector<std::pair<const char*, std::string>> origin_rows(const archive& opened) {
  const std::optional<origin_record> origin = get_origin(opened);
  if (!origin) return {};
  std::vector<std::pair<const char*, std::string>> rows{{"command", words_text(origin->command)},
                                                        {"variables", words_text(origin->variables)},
                                                        {"software", software_text(*origin)}};
  std::erase_if(rows, [](const auto& row) { return row.second.empty(); });
  return rows;
}

int print_listing(const std::string& folder, const std::vector<std::string>& paths) {
  std::uint64_t bytes = 0;
  for (const std::string& path : paths) bytes += facts_of(path).bytes;
  print_line(fmt::format("{} holds {} in {}, the newest first", folder, size_text(bytes),
                         count_text(paths.size(), "file")));

  std::vector<std::pair<std::string, std::string>> unreadable;
  const auto note_failure = [&](const std::string& path, const error& problem) {
    unreadable.emplace_back(path, problem.what());
  };
  std::vector<listed_archive> all = list_archives(paths, note_failure);
  sort_by_key(all, [](const listed_archive& one) { return UINT64_MAX - one.captured; });
  for (const listed_archive& one : all) {
    try {
      print_entry(one);
    } catch (const damaged_archive& problem) {
      note_failure(one.file->path(), problem);
    }
  }
  for (const auto& [path, problem] : unreadable) {
    const file_facts facts = facts_of(path);
    print_line(fmt::format("{}: {}, {}", file_name(path), size_text(facts.bytes), age_text(facts.modified)));
    print_row("unreadable", problem);
  }
  return unreadable.empty() ? 0 : failure_status;
}

}  // namespace medusa::cli
