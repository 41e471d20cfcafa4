#include "runtime/code/image.hpp"

#include <cstring>
#include <utility>

#include "runtime/code/image_formats.hpp"
#include "support/error.hpp"

namespace medusa {
namespace image_formats {

std::string_view checked_bytes::slice(std::uint64_t offset, std::uint64_t size, const char* what) const {
  if (offset > limit_ || size > limit_ - offset) {
    fail("the {} is cut short or damaged: it has no room for {} ({} bytes at offset {})", format_, what, size,
         offset);
  }
  return {data_ + offset, size};
}

void name_set::add(std::string_view name) {
  // Symbols can share the bytes of a name, so the image's size does not limit this.
  constexpr std::uint64_t limit = 256 << 20;
  bytes_seen_ += name.size();
  if (bytes_seen_ > limit) fail("the names of the image's variables take more than {} MiB", limit >> 20);
  if (!name.empty() && !names_.contains(name)) names_.emplace(name);
}

}  // namespace image_formats

namespace {

using namespace image_formats;

constexpr std::uint32_t wrapper_magic = 0x466243B1;
constexpr std::string_view wrapper_magic_bytes = "\xb1\x43\x62\x46";

// Stops at a text's end, which may come before the magic's.
bool starts_with(const char* image, std::string_view magic) {
  return std::strncmp(image, magic.data(), magic.size()) == 0;
}

void check_wrapper_version(std::uint32_t version) {
  if (version != 1 && version != 2) fail("the fatbin wrapper has version {}, and 1 and 2 are known", version);
}

std::string_view wrapped_fatbin(const char* fatbin) {
  if (fatbin == nullptr || !starts_with(fatbin, fatbin_magic)) {
    fail("the fatbin wrapper points at something that is not a fatbin");
  }
  return measure_fatbin({"fatbin", fatbin});
}

image_view view_wrapper(const char* image) {
  struct {
    std::uint32_t magic;
    std::uint32_t version;
    const char* fatbin;
    const char* const* relocatable;  // ends in null; version 1 keeps a file name here
  } wrapper;
  std::memcpy(&wrapper, image, sizeof wrapper);
  check_wrapper_version(wrapper.version);
  image_view view{wrapper.version, {wrapped_fatbin(wrapper.fatbin)}};
  if (wrapper.version == 2 && wrapper.relocatable != nullptr) {
    for (const char* const* next = wrapper.relocatable; *next != nullptr; ++next) {
      view.parts.push_back(wrapped_fatbin(*next));
    }
  }
  return view;
}

}  // namespace

image_view view_image(const void* image) {
  if (image == nullptr) fail("the image is a null pointer");
  const char* start = static_cast<const char*>(image);
  if (starts_with(start, wrapper_magic_bytes)) return view_wrapper(start);
  if (starts_with(start, fatbin_magic)) return {0, {measure_fatbin({"fatbin", start})}};
  if (starts_with(start, cubin_magic)) return {0, {measure_cubin({"cubin", start})}};
  return {0, {measure_ptx(start)}};
}

std::string_view measure_image(std::string_view bytes) {
  if (bytes.starts_with(wrapper_magic_bytes)) {
    fail("the image is a fatbin wrapper, whose pointers mean nothing outside its process");
  }
  if (bytes.starts_with(cubin_magic)) return measure_cubin({"cubin", bytes});
  if (!bytes.starts_with(fatbin_magic)) return measure_ptx(bytes);
  const std::string_view fatbin = measure_fatbin({"fatbin", bytes});
  check_fatbin_entries(fatbin);
  return fatbin;
}

std::vector<std::string> global_names(std::string_view part) {
  const std::string_view image = measure_image(part);
  name_set names;
  if (image.starts_with(fatbin_magic)) {
    add_fatbin_globals(image, names);
  } else if (image.starts_with(cubin_magic)) {
    add_cubin_globals(image, names);
  } else {
    add_ptx_globals(image, names);
  }
  return names.sorted();
}

owned_image::owned_image(std::uint32_t wrapper_version, std::vector<std::string> parts)
    : parts_(std::move(parts)) {
  if (wrapper_version != 0) check_wrapper_version(wrapper_version);
  if (parts_.empty()) fail("the image has no parts");
  if (parts_.size() > 1 && wrapper_version != 2) {
    fail("the image has {} parts, and only a version 2 wrapper can list more than one", parts_.size());
  }
  for (const std::string& part : parts_) {
    const std::size_t extra = part.size() - measure_image(part).size();
    if (extra != 0) fail("the image is followed by {} bytes that are no part of it", extra);
    if (wrapper_version != 0 && !part.starts_with(fatbin_magic)) fail("a wrapper can hold only fatbins");
  }
  for (std::size_t index = 1; index < parts_.size(); ++index) relocatable_.push_back(parts_[index].data());
  relocatable_.push_back(nullptr);
  wrapper_ = {wrapper_magic, wrapper_version, parts_.front().c_str(),
              wrapper_version == 2 ? relocatable_.data() : nullptr};
}

const void* owned_image::for_driver() const { return wrapper_.version == 0 ? wrapper_.fatbin : &wrapper_; }

image_view owned_image::view() const { return {wrapper_.version, {parts_.begin(), parts_.end()}}; }

}  // namespace medusa
