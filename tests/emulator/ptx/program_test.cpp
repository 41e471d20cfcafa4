// What nvcc makes of a function must give the results that the host's compiler gets.
#include <gtest/gtest.h>

#include "tests/emulator/ptx/harness.hpp"
#include "tests/emulator/ptx/operands.hpp"
#include "tests/emulator/ptx/programs.hpp"

extern "C" const unsigned char ptx_programs_image[];
extern "C" const unsigned char ptx_programs_debug_image[];

namespace medusa::testing {
namespace {

using namespace programs;

struct build {
  const char* name;
  const unsigned char* image;
  const char* vector_level;
};

std::ostream& operator<<(std::ostream& stream, const build& shown) { return stream << shown.name; }

class compiled_program : public ::testing::TestWithParam<build> {
 protected:
  // `tolerance` gives the relative error allowed in a result, by its number.
  static void compare(const char* kernel, void (*on_host)(u64, u64, u64, results),
                      double (*tolerance)(int) = nullptr) {
    constexpr unsigned blocks = 20;
    constexpr unsigned threads = 100;
    const setting level("MEDUSA_EMULATOR_VECTOR", GetParam().vector_level);
    machine gpu(GetParam().image);
    const auto in = gpu.upload(awkward_words(3 * blocks * threads));
    const auto out = gpu.allocate<u64>(most_results * blocks * threads);
    gpu.run(kernel, line(blocks, threads), in.data(), out.data());
    for (std::size_t i = 0; i < blocks * threads; ++i) {
      u64 expected[most_results] = {};
      on_host(in[3 * i], in[3 * i + 1], in[3 * i + 2], {expected});
      for (int k = 0; k < most_results; ++k) {
        const u64 found = out[most_results * i + k];
        if (found == expected[k]) continue;
        const double error = std::fabs(bits_as<double>(found) / bits_as<double>(expected[k]) - 1);
        ASSERT_TRUE(tolerance != nullptr && error < tolerance(k))
            << "result " << k << std::hex << " of " << in[3 * i] << ", " << in[3 * i + 1] << ", "
            << in[3 * i + 2] << " is " << found << ", not " << expected[k];
      }
    }
  }
};

TEST_P(compiled_program, integer_arithmetic) { compare("run_integers", integers); }
TEST_P(compiled_program, float_arithmetic) { compare("run_floats", floats); }
TEST_P(compiled_program, narrow_float_arithmetic) { compare("run_halves", halves); }
TEST_P(compiled_program, branches_calls_and_local_memory) { compare("run_control", control); }

TEST_P(compiled_program, math_library) {
  compare("run_functions", functions, [](int k) { return k < single_precision_functions ? 1e-6 : 2e-15; });
}

INSTANTIATE_TEST_SUITE_P(ptx, compiled_program,
                         ::testing::Values(build{"optimised", ptx_programs_image, ""},
                                           build{"scalar", ptx_programs_image, "scalar"},
                                           build{"debug", ptx_programs_debug_image, ""}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace medusa::testing
