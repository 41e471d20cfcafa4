// An archive's origin: the command and the software that it was captured from.
//
// The origin decides which of a folder's archives a start tries, and never whether a stage restores. So a
// reader that ignores it is still right, and the index does not name it: it is the file's first chunk, and
// begins with `origin_magic`.
#pragma once

#include <optional>

#include "serialization/archive.hpp"
#include "serialization/command_words.hpp"

namespace medusa {

inline constexpr std::string_view origin_magic = "\x89MEDUSA origin\n";

struct origin_record {
  std::string command;                // its storable words, each ended by a zero byte
  std::string variables;              // the engine's variables, in the same form
  bool needs_same_arguments = false;  // the program set no config, so every argument counts
  bool lacks_other_hosts = false;     // the job's other hosts wrote their archives to other folders
  std::string program;                // the id of the file that the command's first word named
  // Files and folders of packages, as restore/archive/software.hpp describes them. A start needs the first
  // kind. One of the second kind counts only where it exists, since a start may generate or download it.
  std::vector<file_record> needed;
  std::vector<file_record> used;
  // The program is a wrapper or a script that leaves the choice of Python's environment to PATH. The files'
  // paths from the program then start at the folder of `python3`.
  bool finds_python_on_path = false;
};

[[nodiscard]] std::string pack_words(const word_list& words);
[[nodiscard]] word_list unpack_words(std::string_view packed);
[[nodiscard]] command_outline outline_of(const origin_record& origin);

// The origin must be the first chunk that is put.
void put_origin(chunk_sink& sink, const origin_record& origin);
// Returns nothing for an archive of a release that stored no origin.
[[nodiscard]] std::optional<origin_record> get_origin(const archive& opened);

// Returns eight hexadecimal digits, which are the same for the same outline and software.
[[nodiscard]] std::string tag_of(const origin_record& origin);

}  // namespace medusa
