// MEDUSA_EMULATOR_UNTIDY: random contents in fresh memory, and atomics in random order.

#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <set>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

// Each thread adds 1 to a counter and stores what it found there, which is its place in the order.
constexpr const char* take_tickets_ptx = R"(
.version 8.0
.target sm_80
.address_size 64
.visible .entry take_tickets(.param .u64 counter, .param .u64 tickets) {
  .reg .u64 %counter, %tickets;
  .reg .u32 %block, %size, %thread, %ticket;
  .reg .f32 %found;
  ld.param.u64 %counter, [counter];
  ld.param.u64 %tickets, [tickets];
  mov.u32 %block, %ctaid.x;
  mov.u32 %size, %ntid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %thread, %block, %size, %thread;
  mad.wide.u32 %tickets, %thread, 4, %tickets;
  atom.global.add.f32 %found, [%counter], 0f3F800000;
  cvt.rzi.u32.f32 %ticket, %found;
  st.global.u32 [%tickets], %ticket;
  ret;
})";

class Untidy : public driver_test {
 protected:
  std::vector<std::uint64_t> words_at(CUdeviceptr address, std::size_t count) {
    std::vector<std::uint64_t> words(count);
    OK(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(words.data()), address, count * sizeof words[0], stream));
    OK(cuStreamSynchronize(stream));
    return words;
  }

  // Returns each thread's place in the order, divided by `group`.
  std::vector<unsigned> order_of(unsigned blocks, unsigned threads, unsigned group = 1) {
    CUkernel kernel = nullptr;
    OK(cuLibraryGetKernel(&kernel, load_library(take_tickets_ptx), "take_tickets"));
    std::vector<unsigned> tickets(std::size_t{blocks} * threads);
    CUdeviceptr results = allocate(tickets.size() * sizeof tickets[0]);
    write(word, 0);
    void* arguments[] = {&word, &results};
    OK(cuLaunchKernel(reinterpret_cast<CUfunction>(kernel), blocks, 1, 1, threads, 1, 1, 0, stream, arguments,
                      nullptr));
    OK(cuStreamSynchronize(stream));
    OK(cuMemcpyDtoH(tickets.data(), results, tickets.size() * sizeof tickets[0]));

    std::vector<unsigned> each_once(tickets.size());
    std::iota(each_once.begin(), each_once.end(), 0U);
    EXPECT_TRUE(std::ranges::is_permutation(tickets, each_once));
    for (unsigned& ticket : tickets) ticket /= group;
    return tickets;
  }
};

TEST_F(Untidy, EveryKindOfFreshMemoryIsRandomAndStaysAsItWasFound) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_UNTIDY", "1"});
  constexpr std::size_t count = 20000;  // more than is filled at a time
  constexpr std::size_t bytes = count * sizeof(std::uint64_t);
  CUdeviceptr pooled = 0;
  CUdeviceptr managed = 0;
  OK(cuMemAllocAsync(&pooled, bytes, stream));
  OK(cuMemAllocManaged(&managed, bytes, CU_MEM_ATTACH_GLOBAL));
  const CUdeviceptr mapped = reserve(granule());
  map_granule(mapped);
  const auto pinned = reinterpret_cast<CUdeviceptr>(allocate_pinned(bytes));

  std::set<std::uint64_t> distinct;
  for (const CUdeviceptr address : {allocate(bytes), pooled, managed, mapped, pinned}) {
    const std::vector<std::uint64_t> words = words_at(address, count);
    distinct.insert(words.begin(), words.end());
    EXPECT_EQ(words_at(address, count), words);
  }
  EXPECT_EQ(distinct.size(), 5 * count);
}

TEST_F(Untidy, FreshMemoryDiffersBetweenProcesses) {
  if (is_child()) {
    std::cerr << words_at(allocate(8), 1).front();
    return;
  }
  const auto first_word = [](const char* untidy) {
    const outcome result = run_child({{"MEDUSA_EMULATOR_UNTIDY", untidy}});
    expect_passed(result);
    return result.err;
  };
  EXPECT_NE(first_word("1"), first_word("1"));
  EXPECT_EQ(first_word("0"), first_word("0"));
}

TEST_F(Untidy, AHugeAllocationCostsOnlyWhatIsTouched) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_UNTIDY", "1"}, {"MEDUSA_EMULATOR_MEMORY", "80G"});
  const std::size_t bytes = std::size_t{70} << 30;
  const std::vector<std::uint64_t> last = words_at(allocate(bytes) + bytes - 16, 2);
  EXPECT_NE(last[0], last[1]);
  rusage usage{};
  ASSERT_EQ(getrusage(RUSAGE_SELF, &usage), 0);
  EXPECT_LT(usage.ru_maxrss, 1 << 20);  // in KiB
}

TEST_F(Untidy, LanesWarpsAndBlocksTakeAnotherOrderInEachLaunch) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_UNTIDY", "1"}, {"MEDUSA_EMULATOR_THREADS", "1"});
  EXPECT_NE(order_of(1, 32), order_of(1, 32));
  EXPECT_NE(order_of(1, 1024, 32), order_of(1, 1024, 32));
  for (const unsigned blocks : {40, 256, 600}) EXPECT_NE(order_of(blocks, 1), order_of(blocks, 1));
}

TEST_F(Untidy, ATidyDriverKeepsOneOrder) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_UNTIDY", "0"}, {"MEDUSA_EMULATOR_THREADS", "1"});
  EXPECT_TRUE(std::ranges::is_sorted(order_of(3, 70)));
}

}  // namespace
}  // namespace medusa::testing
