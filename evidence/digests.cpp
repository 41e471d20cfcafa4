#include "evidence/digests.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "serialization/evidence.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t least_total_for_kernel = 256 << 20;
constexpr std::uint64_t least_part_for_kernel = 1 << 20;
constexpr std::uint64_t fetch_bytes = 256 << 10;
constexpr std::uint64_t host_piece_bytes = 1 << 20;

// A block's digest is the sum of mix(word, position) over its 64-bit words, so threads can add in any order.
// For a given position the function is a bijection, so a change to one word always changes the sum.
std::uint64_t mix(std::uint64_t word, std::uint64_t position) {
  std::uint64_t value = word + (position + 1) * 0x9E3779B97F4A7C15;
  value = (value ^ value >> 32) * 0xD6E8FEB86659FD93;
  value = (value ^ value >> 32) * 0xD6E8FEB86659FD93;
  return value ^ value >> 32;
}

// Adds the sum of block `ctaid.y` to `sums`. This is PTX of an old version, written by hand, because the
// toolkit that builds Medusa may be newer than the driver that runs it.
constexpr const char* kernel_text = R"(
.version 7.0
.target sm_52
.address_size 64
.visible .global .align 8 .u64 sums[64];
.visible .entry digest(.param .u64 start, .param .u64 block_words, .param .u64 all_words) {
  .reg .pred %done;
  .reg .b32 %block, %group, %groups, %thread, %threads;
  .reg .b64 %start, %words, %all, %number, %first, %position, %step, %sum, %value, %other, %address;
  ld.param.u64 %start, [start];
  ld.param.u64 %words, [block_words];
  ld.param.u64 %all, [all_words];
  mov.u32 %block, %ctaid.y;
  mov.u32 %group, %ctaid.x;
  mov.u32 %groups, %nctaid.x;
  mov.u32 %thread, %tid.x;
  mov.u32 %threads, %ntid.x;
  cvt.u64.u32 %number, %block;
  mul.lo.u64 %first, %number, %words;
  sub.u64 %all, %all, %first;
  min.u64 %words, %words, %all;
  cvta.to.global.u64 %start, %start;
  mad.lo.u64 %start, %first, 8, %start;
  mad.lo.u32 %thread, %group, %threads, %thread;
  cvt.u64.u32 %position, %thread;
  mul.wide.u32 %step, %groups, %threads;
  mov.u64 %sum, 0;
NEXT:
  setp.ge.u64 %done, %position, %words;
  @%done bra END;
  mad.lo.u64 %address, %position, 8, %start;
  ld.global.u64 %value, [%address];
  add.u64 %other, %position, 1;
  mad.lo.u64 %value, %other, 0x9E3779B97F4A7C15, %value;
  shr.u64 %other, %value, 32;
  xor.b64 %value, %value, %other;
  mul.lo.u64 %value, %value, 0xD6E8FEB86659FD93;
  shr.u64 %other, %value, 32;
  xor.b64 %value, %value, %other;
  mul.lo.u64 %value, %value, 0xD6E8FEB86659FD93;
  shr.u64 %other, %value, 32;
  xor.b64 %value, %value, %other;
  add.u64 %sum, %sum, %value;
  add.u64 %position, %position, %step;
  bra NEXT;
END:
  mov.u64 %address, sums;
  mad.lo.u64 %address, %number, 8, %address;
  red.global.add.u64 [%address], %sum;
  ret;
}
)";
static_assert(most_blocks == 64, "the kernel has room for 64 sums");

// `bytes` begin at word `position` of their block. A last part of a word counts as if zeros followed it.
std::uint64_t sum_of(std::string_view bytes, std::uint64_t position) {
  std::uint64_t sum = 0;
  std::uint64_t word = 0;
  for (; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    sum += mix(word, position++);
  }
  word = 0;
  bytes.copy(reinterpret_cast<char*>(&word), sizeof word);
  return bytes.empty() ? sum : sum + mix(word, position);
}

std::vector<std::uint64_t> as_digests(std::vector<std::uint64_t> sums) {
  std::ranges::replace(sums, no_digest, no_digest + 1);
  return sums;
}

}  // namespace

std::vector<std::uint64_t> block_digests(std::string_view bytes) {
  std::vector<std::uint64_t> sums(block_count(bytes.size()));
  for (std::size_t number = 0; number < sums.size(); ++number) {
    const range block = block_of(range{0, bytes.size()}, number);
    sums[number] = sum_of(bytes.substr(block.address, block.size), 0);
  }
  return as_digests(std::move(sums));
}

memory_reader::memory_reader(device_table& devices, std::uint64_t expected_bytes)
    : devices_(devices), uses_kernel_(expected_bytes > least_total_for_kernel) {}

memory_reader::~memory_reader() {
  for (const auto& [device, kernel] : kernels_) {
    if (kernel.module == nullptr) continue;
    try {
      const context_scope scope(devices_.context(device));
      MEDUSA_CLEAN(cuModuleUnload, kernel.module);
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): the module has gone with its context
    }
  }
}

std::string memory_reader::read(const memory_part& part) {
  const range wanted = part.addresses;
  if (wanted.size >= fetch_bytes || part.mapped_until <= wanted.end())
    return devices_.read(part.device, wanted);
  if (!range{fetched_from_, fetched_.size()}.holds(wanted)) {
    fetched_ = devices_.read(part.device,
                             {wanted.address, std::min(fetch_bytes, part.mapped_until - wanted.address)});
    fetched_from_ = wanted.address;
  }
  return fetched_.substr(wanted.address - fetched_from_, wanted.size);
}

const memory_reader::digest_kernel& memory_reader::kernel_on(std::uint32_t device) {
  const auto [entry, is_new] = kernels_.try_emplace(device);
  digest_kernel& kernel = entry->second;
  if (!is_new) return kernel;
  const context_scope scope(devices_.context(device));
  CUmodule module = nullptr;
  if (MEDUSA_TRY(cuModuleLoadData, &module, kernel_text) != CUDA_SUCCESS) return kernel;
  kernel.module = module;
  MEDUSA_CUDA(cuModuleGetFunction, &kernel.function, module, "digest");
  MEDUSA_CUDA(cuModuleGetGlobal, &kernel.sums, nullptr, module, "sums");
  return kernel;
}

std::vector<std::uint64_t> memory_reader::sums_on_device(const memory_part& part) {
  constexpr unsigned threads = 256;
  constexpr std::uint64_t words_per_thread = 64;
  constexpr std::uint64_t most_groups = 128;
  const digest_kernel& kernel = kernel_on(part.device);
  std::vector<std::uint64_t> sums(block_count(part.addresses.size));
  const std::uint64_t sums_bytes = sums.size() * sizeof sums[0];
  std::uint64_t start = part.addresses.address;
  std::uint64_t block_words = block_bytes(part.addresses.size) / 8;
  std::uint64_t all_words = part.addresses.size / 8;
  std::array<void*, 3> arguments{&start, &block_words, &all_words};
  const auto groups =
      static_cast<unsigned>(std::min(block_words / (threads * words_per_thread) + 1, most_groups));

  const context_scope scope(devices_.context(part.device));
  CUstream stream = devices_.stream(part.device);
  MEDUSA_CUDA(cuMemsetD8Async, kernel.sums, 0, sums_bytes, stream);
  MEDUSA_CUDA(cuLaunchKernel, kernel.function, groups, sums.size(), 1, threads, 1, 1, 0, stream,
              arguments.data(), nullptr);
  devices_.copy(part.device, address_of(sums.data()), part.device, {kernel.sums, sums_bytes});
  const range last_bytes{start + all_words * 8, part.addresses.size % 8};
  sums.back() += sum_of(devices_.read(part.device, last_bytes), all_words % block_words);
  return sums;
}

std::vector<std::uint64_t> memory_reader::digests(const memory_part& part) {
  const range whole = part.addresses;
  if (whole.size < least_part_for_kernel) return block_digests(read(part));
  if (uses_kernel_ && part.is_device_memory && whole.address % 8 == 0 &&
      kernel_on(part.device).module != nullptr)
    return as_digests(sums_on_device(part));
  std::vector<std::uint64_t> sums(block_count(whole.size));
  for (std::size_t number = 0; number < sums.size(); ++number) {
    const range block = block_of(whole, number);
    for (std::uint64_t done = 0; done < block.size; done += host_piece_bytes) {
      const range piece{block.address + done, std::min(host_piece_bytes, block.size - done)};
      sums[number] += sum_of(read(part.narrowed_to(piece)), done / 8);
    }
  }
  return as_digests(std::move(sums));
}

}  // namespace medusa
