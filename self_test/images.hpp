// The GPU code that the self-test loads.
#pragma once

#include <string>
#include <string_view>

// kernels.cu as a fatbin. It needs a driver of the toolkit's version, and a GPU of sm_80 or later.
extern "C" const unsigned char self_test_fatbin[];

namespace medusa::self_test {

// Returns kernels.cu as PTX that every supported driver and GPU compiles. The text stays valid until the
// process ends. Each label gives different bytes, so Medusa takes it for another image.
[[nodiscard]] const char* portable_ptx(std::string_view label = "main");

// Has the kernel append_cluster_size(unsigned* word), which needs sm_90.
extern const char* const cluster_ptx;

}  // namespace medusa::self_test
