// Where the driver puts memory, and what happens to pinned pages.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <sstream>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

// Medusa takes a word below this for a number, unless it points into memory that the program has obtained.
constexpr CUdeviceptr first_high_address = 1ULL << 40;

std::string in_hex(CUdeviceptr address) {
  return (std::ostringstream() << std::showbase << std::hex << address).str();
}

// Zero if the driver does not know the address.
unsigned memory_type(CUdeviceptr address) {
  unsigned type = 0;
  CUpointer_attribute which = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  void* data = &type;
  OK(cuPointerGetAttributes(1, &which, &data, address));
  return type;
}

class Addresses : public driver_test {
 protected:
  void SetUp() override {
    driver_test::SetUp();
    if (attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) == 0)
      GTEST_SKIP() << "registered memory has other addresses on this device";
  }

  unsigned* map_page(int sharing) {
    void* page = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    at_end([=] { munmap(page, 4096); });
    return static_cast<unsigned*>(page);
  }

  unsigned* registered(unsigned* page) {
    OK(cuMemHostRegister(page, 4096, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    at_end([=] { cuMemHostUnregister(page); });
    return page;
  }

  // The parent writes while its child is alive, since only then is a private page copied.
  bool sees_a_write_after_a_fork(unsigned* page) {
    *page = 1;
    int ends[2];
    if (pipe(ends) != 0) throw std::runtime_error("there is no pipe");
    const pid_t child = fork();
    if (child == 0) _exit(static_cast<int>(::read(ends[0], ends, 1)));
    *page = 2;
    EXPECT_EQ(::write(ends[1], "", 1), 1);
    EXPECT_EQ(waitpid(child, nullptr, 0), child);
    for (const int end : ends) close(end);
    void* arguments[] = {&word, &page};
    OK(cuLaunchKernel(function("copy_word"), 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
    return read(word) == 2;
  }
};

// Real graphs hold words at each of these addresses, all of them numbers.
TEST_F(Addresses, TheDriverMayAdmitToMemoryOfItsOwn) {
  bool is_any_known = false;
  for (const CUdeviceptr address : {0x200000000, 0x200200000, 0x200c00000, 0x200e00000, 0x300000000}) {
    note("memory type at " + in_hex(address), memory_type(address));
    is_any_known |= memory_type(address) != 0;
  }
  observe_quirk("known-driver-region", is_any_known);
  EXPECT_EQ(memory_type(0xFFFFF000), 0U) << "Medusa expects nothing in the first 4 GiB";
}

TEST_F(Addresses, PoolsAndPinnedMemoryMayBeLow) {
  IN_OWN_PROCESS();
  CUdeviceptr pooled = 0;
  OK(cuMemAllocAsync(&pooled, 64, stream));
  const auto pinned = reinterpret_cast<CUdeviceptr>(allocate_pinned(64));
  note("first address of a pool", in_hex(pooled));
  note("first pinned address", in_hex(pinned));
  observe_quirk("low-pools", pooled < first_high_address);
  observe_quirk("low-pinned-memory", pinned < first_high_address);
  EXPECT_NE(pooled >> 32, 0U);
  EXPECT_NE(pinned >> 32, 0U);
  OK(cuMemFreeAsync(pooled, stream));
}

TEST_F(Addresses, PlainAllocationsAndGlobalsAreHigh) {
  CUdeviceptr global = 0;
  OK(cuModuleGetGlobal(&global, nullptr, module, "counter"));
  note("address of an allocation", in_hex(word));
  note("address of a global", in_hex(global));
  EXPECT_GE(word, first_high_address);
  EXPECT_GE(global, first_high_address);
}

TEST_F(Addresses, SharedPagesStayPinnedAcrossAFork) {
  EXPECT_TRUE(sees_a_write_after_a_fork(registered(map_page(MAP_SHARED))));
  EXPECT_TRUE(sees_a_write_after_a_fork(allocate_pinned(4)));
  observe_quirk("fork-detaches-pages", !sees_a_write_after_a_fork(registered(map_page(MAP_PRIVATE))));
}

// Medusa registers pages where the program calls cuMemHostAlloc, so the first should wait only if the second
// does.
TEST_F(Addresses, PinningMayWaitForQueuedWork) {
  const auto waits = [&](const std::function<void()>& pin) {
    const gate held(stream, 0.5);
    pin();
    return held.passed();
  };
  note("cuMemHostAlloc waited for a stream", waits([&] { allocate_pinned(4 * mebibyte); }));
  unsigned* page = map_page(MAP_SHARED);
  observe_quirk("registering-waits", waits([&] { registered(page); }));
  OK(launch(store, reinterpret_cast<CUdeviceptr>(page), 7));
  OK(cuStreamSynchronize(stream));
  EXPECT_EQ(*page, 7U);
}

}  // namespace
}  // namespace medusa::testing
