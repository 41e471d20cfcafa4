#include "self_test/images.hpp"

#include <deque>

#include "support/error.hpp"

extern "C" const unsigned char self_test_ptx[];

namespace medusa::self_test {

// nvcc declares its own version of PTX, which a driver for an earlier version of CUDA refuses. The kernels
// need nothing so new, so this replaces the declarations.
const char* portable_ptx(std::string_view label) {
  static auto* const images = new std::deque<std::string>;
  const std::string_view compiled = reinterpret_cast<const char*>(self_test_ptx);
  const std::string_view body = compiled.substr(compiled.find(".address_size"));
  return images->emplace_back(fmt::format(".version 8.0\n.target sm_70\n{}// {}\n", body, label)).c_str();
}

const char* const cluster_ptx = R"(
.version 8.0
.target sm_90
.address_size 64
.visible .entry append_cluster_size(.param .u64 word) {
  .reg .pred %is_other;
  .reg .b32 %block, %size, %value;
  .reg .b64 %word;
  mov.u32 %block, %ctaid.x;
  setp.ne.u32 %is_other, %block, 0;
  @%is_other ret;
  ld.param.u64 %word, [word];
  mov.u32 %size, %cluster_nctarank;
  ld.u32 %value, [%word];
  mad.lo.u32 %value, %value, 10, %size;
  st.u32 [%word], %value;
  ret;
}
)";

}  // namespace medusa::self_test
