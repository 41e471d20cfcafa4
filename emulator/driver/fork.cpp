#include "emulator/driver/fork.hpp"

#include <cstring>
#include <fstream>
#include <string>

#include "emulator/driver/address_space.hpp"

namespace medusa::emulator {
namespace {

// Whether the page is copied on writing after a fork: it is neither shared ("sh") nor kept from children
// ("dc").
bool is_copied_on_write(std::uint64_t address) {
  std::ifstream listing("/proc/thread-self/smaps");
  bool is_inside = false;
  for (std::string line; std::getline(listing, line);) {
    char* dash = nullptr;
    const std::uint64_t begin = std::strtoull(line.c_str(), &dash, 16);
    if (*dash == '-') is_inside = begin <= address && address < std::strtoull(dash + 1, nullptr, 16);
    if (is_inside && line.starts_with("VmFlags:"))
      return line.find(" sh") == std::string::npos && line.find(" dc") == std::string::npos;
  }
  return false;
}

}  // namespace

// On the systems that have this fault, the parent moves to a new page at its next write, and the device keeps
// the old one. Here the two part at once.
void detach_private_pages() {
  const driver_lock lock;
  for (auto& [begin, one] : addresses().mappings) {
    const bool is_attached =
        one.kind == memory_kind::registered && reinterpret_cast<std::uint64_t>(one.memory->bytes()) == begin;
    if (!is_attached || !is_copied_on_write(begin)) continue;
    auto old_pages = physical_memory::on_host(one.size, false);
    std::memcpy(old_pages->bytes(), one.memory->bytes(), one.size);
    one.memory = std::move(old_pages);
  }
}

}  // namespace medusa::emulator
