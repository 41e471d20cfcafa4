#include "support/heap.hpp"

#include <malloc.h>

#include <array>
#include <cstdlib>

namespace medusa {

void extend_thread_heap() {
  constexpr std::size_t step = 120 << 10;  // malloc would serve a larger block with mmap, not from the heap
  std::array<void* volatile, 35> blocks{};
  for (void* volatile& block : blocks) block = std::malloc(step);
  for (void* block : blocks) std::free(block);
}

void trim_heap() { malloc_trim(0); }

}  // namespace medusa
