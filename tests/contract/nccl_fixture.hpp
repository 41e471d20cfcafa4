// What tests of NCCL share. It works with the stand-in and with NVIDIA's library alike.
#pragma once

#include <nccl.h>

#include "tests/contract/fixture.hpp"

// Runs the rest of the test in `size` new processes, each with `comm` as its end of one communicator.
#define ON_RANKS(size, ...)                                                                 \
  if (!::medusa::testing::is_child()) {                                                     \
    for (const auto& result : run_ranks(size, ::medusa::testing::environment{__VA_ARGS__})) \
      ::medusa::testing::expect_passed(result);                                             \
    return;                                                                                 \
  }                                                                                         \
  OK(join())

namespace medusa::testing {

// For OK.
void require_success(ncclResult_t result, const char* call, const char* file, int line);

// All ranks use device 0. NCCL allows that because each claims to be on a host of its own. With
// MEDUSA_TEST_OWN_DEVICE among the changes, device 0 is another GPU for each rank.
class nccl_test : public driver_test {
 protected:
  static std::vector<outcome> run_ranks(int size, const environment& changes = {});

  // In a child. The communicator is destroyed after the test, unless `comm` is null by then.
  ncclResult_t join();

  // A buffer with these words, and the first words of a buffer once the stream is idle.
  void* upload(const std::vector<unsigned>& words);
  std::vector<unsigned> download(const void* buffer, std::size_t count);

  [[nodiscard]] void* word_pointer() const { return reinterpret_cast<void*>(word); }
  ncclResult_t sum_word(CUstream in = nullptr);
  void warm_up();  // connects the ranks, and zeroes the word

  ncclComm_t comm = nullptr;
  int rank = 0;
  int size = 0;
};

}  // namespace medusa::testing
