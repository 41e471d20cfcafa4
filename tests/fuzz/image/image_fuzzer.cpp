// Any bytes give an image or a medusa::error, and an accepted image is safe to read without its size.
#include <cstdint>
#include <cstdlib>
#include <string>

#include "runtime/code/image.hpp"
#include "support/error.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::string_view image;
  try {
    image = medusa::measure_image({reinterpret_cast<const char*>(data), size});
  } catch (const medusa::error&) {
    return 0;
  }
  const medusa::owned_image copy(0, {std::string(image)});
  if (medusa::view_image(copy.for_driver()).parts.at(0) != image) std::abort();
  try {
    for (const std::string& name : medusa::global_names(copy.view().parts.at(0))) {
      if (name.empty() || name.find('\0') != std::string::npos) std::abort();
    }
  } catch (const medusa::error&) {
    return 0;
  }
  return 0;
}
