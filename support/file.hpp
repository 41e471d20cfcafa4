// Open files. Every failure throws a medusa::error that names the path.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace medusa {

// Owns a file descriptor, and closes it.
class descriptor {
 public:
  descriptor() = default;
  // Takes over `number`, which may be -1. If the program has closed a standard stream, a new descriptor gets
  // that stream's number, and the program's output would go into Medusa's file. So 0, 1 and 2 are exchanged
  // for a higher number: use get() afterwards.
  explicit descriptor(int number);
  descriptor(descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  descriptor& operator=(descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

class file {
 public:
  // `flags` are open(2)'s. The descriptor is closed on exec.
  file(std::string path, int flags, unsigned mode = 0666);
  file(std::string path, descriptor opened) : path_(std::move(path)), descriptor_(std::move(opened)) {}

  // Opens a file for reading. It refuses a folder, pipe or device, without blocking on it.
  [[nodiscard]] static file open_regular(const std::string& path);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] int number() const { return descriptor_.get(); }
  [[nodiscard]] std::uint64_t size() const;

  // Reads exactly that many bytes. Safe on several threads.
  [[nodiscard]] std::string read_at(std::uint64_t offset, std::size_t bytes) const;
  [[nodiscard]] std::string read_to_end() const;
  // Writes all the bytes, and raises no signal.
  void write(std::string_view bytes) const;

 private:
  std::string path_;
  descriptor descriptor_;
};

[[nodiscard]] std::string read_whole_file(const std::string& path);

}  // namespace medusa
