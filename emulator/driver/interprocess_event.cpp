#include "emulator/driver/interprocess_event.hpp"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <new>

namespace medusa::emulator {
namespace {

// Records in different streams can happen out of order, so each of the latest has a slot of its own.
struct record_slot {
  std::atomic<std::uint64_t> happened = 0;  // the highest number of this slot whose record has happened
  std::atomic<pid_t> recorder = 0;
};

struct shared_state {
  record_slot& slot_of(std::uint64_t number) { return slots[number % slots.size()]; }

  std::atomic<std::uint64_t> newest = 0;
  std::atomic<bool> is_destroyed = false;
  std::array<record_slot, 128> slots;
};

shared_state& state_of(const physical_memory& memory) {
  return *std::launder(reinterpret_cast<shared_state*>(memory.bytes()));
}

// The work of a process that has ended will never happen, so nothing waits for it.
bool is_over(const physical_memory& memory, std::uint64_t number) {
  const record_slot& slot = state_of(memory).slot_of(number);
  const pid_t recorder = slot.recorder;
  return slot.happened >= number || (recorder != 0 && kill(recorder, 0) != 0 && errno == ESRCH);
}

}  // namespace

interprocess_event::interprocess_event(CUdevice device)
    : memory_(physical_memory::on_device(device, sizeof(shared_state), true)), is_imported_(false) {
  new (memory_->prepare(0, sizeof(shared_state), true)) shared_state;
}

interprocess_event::interprocess_event(std::shared_ptr<physical_memory> exported)
    : memory_(std::move(exported)), is_imported_(true) {}

void interprocess_event::record(const shared_milestone& own) {
  known_number_ = ++state_of(*memory_).newest;
  known_ = own;
  state_of(*memory_).slot_of(known_number_).recorder = getpid();
  own->when_reached = [memory = memory_, number = known_number_] {
    std::atomic<std::uint64_t>& happened = state_of(*memory).slot_of(number).happened;
    for (std::uint64_t seen = happened; seen < number && !happened.compare_exchange_weak(seen, number);) {
    }
  };
}

shared_milestone interprocess_event::newest_record() {
  const std::uint64_t number = state_of(*memory_).newest;
  if (number == 0) return nullptr;
  const bool is_new = std::exchange(known_number_, number) != number;
  if (is_new) known_ = std::make_shared<milestone>();
  if (known_->reached) return known_;
  if (is_over(*memory_, number)) {
    known_->reach();
  } else if (is_new) {
    start_driver_thread([memory = memory_, number, awaited = known_] {
      while (!is_over(*memory, number)) usleep(200);
      const driver_lock lock;
      awaited->reach();
    });
  }
  return known_;
}

void interprocess_event::note_destroyed() {
  if (!is_imported_) state_of(*memory_).is_destroyed = true;
}

void interprocess_event::check() const {
  if (is_imported_ && state_of(*memory_).is_destroyed)
    fail_aloud(CUDA_ERROR_INVALID_HANDLE, "an imported event is used after its exporter has destroyed it");
}

}  // namespace medusa::emulator
