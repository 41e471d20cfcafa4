#include "tests/support/files.hpp"

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace medusa::testing {

namespace fs = std::filesystem;

std::string built(std::string_view relative) {
  // Test programs are in libexec/tests.
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path().parent_path() / relative;
}

std::string read_file(const fs::path& path) {
  const std::ifstream in(path, std::ios::binary);
  if (!in) throw std::runtime_error("cannot read " + path.string());
  std::ostringstream contents;
  contents << in.rdbuf();
  return contents.str();
}

void write_file(const fs::path& path, std::string_view contents) {
  std::ofstream out(path, std::ios::binary | std::ios::trunc);
  out << contents << std::flush;
  if (!out) throw std::runtime_error("cannot write " + path.string());
}

temporary_folder::temporary_folder() {
  std::string pattern = fs::temp_directory_path() / "medusa-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  path_ = pattern;
}

temporary_folder::~temporary_folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace medusa::testing
