// Replaces a file so that its path always holds either the whole old file or the whole new file.
#pragma once

#include <string>

#include "support/file.hpp"

namespace medusa {

// Where the file system allows it, the file has no name until it is whole, so a killed writer leaves nothing.
class pending_file {
 public:
  explicit pending_file(std::string path);
  ~pending_file();
  pending_file(const pending_file&) = delete;
  pending_file& operator=(const pending_file&) = delete;

  [[nodiscard]] const file& contents() const { return contents_; }

  // Keeps the permissions of the file that it replaces.
  void publish();
  // Whether another process has removed the unfinished file.
  [[nodiscard]] bool was_removed() const;

 private:
  descriptor create();

  std::string path_;
  std::string folder_;
  std::string temporary_path_;
  bool has_name_ = false;
  file contents_;
};

}  // namespace medusa
