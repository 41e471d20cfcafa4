// Stream memory operations: writing a word, or waiting for one, without a kernel.

#include <unistd.h>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/stream.hpp"

namespace medusa::emulator {
namespace {

bool is_write(CUstreamBatchMemOpType type) {
  return type == CU_STREAM_MEM_OP_WRITE_VALUE_32 || type == CU_STREAM_MEM_OP_WRITE_VALUE_64;
}

std::uint64_t word_bytes(CUstreamBatchMemOpType type) {
  switch (type) {
    case CU_STREAM_MEM_OP_WAIT_VALUE_32:
    case CU_STREAM_MEM_OP_WRITE_VALUE_32: return 4;
    case CU_STREAM_MEM_OP_WAIT_VALUE_64:
    case CU_STREAM_MEM_OP_WRITE_VALUE_64: return 8;
    default: not_emulated("memory barriers and flushes in a stream");
  }
}

// Waits and writes have one layout, so both are read as waits.
const mapping& memory_of(const CUstreamBatchMemOpParams& operation, const context& user, CUresult status) {
  const CUdeviceptr address = operation.waitValue.address;
  const mapping* found = addresses().containing(address);
  const CUmemAccess_flags least =
      is_write(operation.operation) ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
  require(found != nullptr && address + word_bytes(operation.operation) <= found->end() &&
              found->access_from(user) >= least,
          "a stream memory operation's word is not accessible", status);
  return *found;
}

template <class Word>
bool is_awaited(Word seen, Word value, unsigned comparison) {
  if (comparison == CU_STREAM_WAIT_VALUE_EQ) return seen == value;
  if (comparison == CU_STREAM_WAIT_VALUE_AND) return (seen & value) != 0;
  return static_cast<std::make_signed_t<Word>>(seen - value) >= 0;
}

// Another process may be the writer, so a wait has to poll.
template <class Word>
void perform(const CUstreamBatchMemOpParams& operation, std::byte* bytes, Word value, const context& runner) {
  const std::atomic_ref<Word> word(*reinterpret_cast<Word*>(bytes));
  if (is_write(operation.operation)) return word.store(value);
  while (!runner.stopped && !is_awaited(word.load(), value, operation.waitValue.flags)) usleep(200);
}

void submit(CUstream in, const CUstreamBatchMemOpParams* operations, unsigned count, unsigned flags) {
  const auto target = stream_for_work(in);
  target->submit(make_batch(target->owner, operations, count, flags));
}

void submit_one(CUstream in, CUstreamBatchMemOpType type, CUdeviceptr address, cuuint64_t value,
                unsigned flags) {
  CUstreamBatchMemOpParams operation{.pad = {}};
  operation.waitValue = {.operation = type, .address = address, .value64 = value, .flags = flags};
  submit(in, &operation, 1, 0);
}

}  // namespace

shared_work make_batch(const std::shared_ptr<context>& user, const CUstreamBatchMemOpParams* operations,
                       unsigned count, unsigned flags) {
  require(operations != nullptr && count >= 1 && count < 256, "a batch has 1 to 255 operations");
  require(flags == 0, "the flags must be 0");
  auto result = std::make_shared<batch_work>();
  result->user = user;
  result->operations.assign(operations, operations + count);
  for (const CUstreamBatchMemOpParams& one : result->operations) {
    require(one.waitValue.address % word_bytes(one.operation) == 0, "the word is not aligned");
    require(one.waitValue.flags <= (is_write(one.operation) ? 0U : unsigned{CU_STREAM_WAIT_VALUE_AND}),
            "the device does not support these flags", CUDA_ERROR_NOT_SUPPORTED);
    memory_of(one, *user, CUDA_ERROR_INVALID_VALUE);
  }
  return result;
}

void batch_work::run(context& runner) const {
  for (const CUstreamBatchMemOpParams& one : operations) {
    const std::uint64_t size = word_bytes(one.operation);
    std::shared_ptr<physical_memory> held;
    std::byte* bytes = nullptr;
    {
      const driver_lock lock;
      const mapping& found = memory_of(one, *user, CUDA_ERROR_ILLEGAL_ADDRESS);
      held = found.memory;
      require(held != nullptr, "a stream memory operation's word is freed", CUDA_ERROR_ILLEGAL_ADDRESS);
      bytes = held->prepare(one.waitValue.address - found.begin, size, false);
    }
    if (size == 4) {
      perform(one, bytes, one.waitValue.value, runner);
    } else {
      perform(one, bytes, one.waitValue.value64, runner);
    }
  }
}

namespace api {

void stream_batch_mem_op(CUstream in, unsigned count, CUstreamBatchMemOpParams* operations, unsigned flags) {
  submit(in, operations, count, flags);
}
void stream_write_value_32(CUstream in, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  submit_one(in, CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value, flags);
}
void stream_write_value_64(CUstream in, CUdeviceptr address, cuuint64_t value, unsigned flags) {
  submit_one(in, CU_STREAM_MEM_OP_WRITE_VALUE_64, address, value, flags);
}
void stream_wait_value_32(CUstream in, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  submit_one(in, CU_STREAM_MEM_OP_WAIT_VALUE_32, address, value, flags);
}
void stream_wait_value_64(CUstream in, CUdeviceptr address, cuuint64_t value, unsigned flags) {
  submit_one(in, CU_STREAM_MEM_OP_WAIT_VALUE_64, address, value, flags);
}

}  // namespace api
}  // namespace medusa::emulator
