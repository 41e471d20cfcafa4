// GPU code as programs hand it to the driver: a fatbin, with or without its wrapper, a cubin or PTX.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace medusa {

struct image_view {
  std::uint32_t wrapper_version = 0;  // 0 when there is no wrapper
  // The image, then the relocatable fatbins that a version 2 wrapper lists. PTX has no final zero here.
  std::vector<std::string_view> parts;
};

// Finds the extent of an image that the driver has accepted, reading only its headers. Throws.
[[nodiscard]] image_view view_image(const void* image);

// The same for untrusted bytes, such as a file's: the image at their start. It has no wrapper. Throws.
[[nodiscard]] std::string_view measure_image(std::string_view bytes);

// The names of the __device__ and __constant__ variables that one part may define, sorted and each
// once. A fatbin's entries can differ, so the driver may not know them all. Throws for damaged bytes.
[[nodiscard]] std::vector<std::string> global_names(std::string_view part);

// A copy of an image that can be handed to the driver, and must outlive what is loaded from it.
class owned_image {
 public:
  // Throws unless each part is a whole image, so that the driver cannot read past its end.
  owned_image(std::uint32_t wrapper_version, std::vector<std::string> parts);
  owned_image(const owned_image&) = delete;
  owned_image& operator=(const owned_image&) = delete;

  [[nodiscard]] const void* for_driver() const;
  [[nodiscard]] image_view view() const;

 private:
  struct wrapper {
    std::uint32_t magic;
    std::uint32_t version;
    const void* fatbin;
    const void* const* relocatable;
  };

  std::vector<std::string> parts_;
  std::vector<const void*> relocatable_;
  wrapper wrapper_{};
};

}  // namespace medusa
