// The memory that a driver gives each cooperative launch, in which cooperative groups keep their grid
// barrier.
#pragma once

#include "emulator/ptx/ptx.hpp"

namespace medusa::emulator::ptx {

// Adds itself to the memory that a launch may touch. It must outlive the launch.
class grid_workspace final : public global_memory {
 public:
  void attach_to(launch& work) {
    others_ = work.memory;
    work.memory = this;
    work.grid_workspace = begin();
  }

  [[nodiscard]] std::optional<region> find(std::uint64_t address) const override {
    if (address - begin() >= sizeof words_) return others_->find(address);
    return region{begin(), begin() + sizeof words_, reinterpret_cast<std::byte*>(words_.data()), true};
  }
  [[nodiscard]] std::vector<std::byte*> find_copies(std::uint64_t address, unsigned size,
                                                    bool writes) const override {
    return others_->find_copies(address, size, writes);
  }
  [[nodiscard]] bool multicasts_plain_stores() const override { return others_->multicasts_plain_stores(); }

 private:
  // No device memory can have the address of this object.
  [[nodiscard]] std::uint64_t begin() const { return reinterpret_cast<std::uint64_t>(words_.data()); }

  const global_memory* others_ = nullptr;
  mutable std::array<std::uint32_t, 2> words_{sizeof words_, 0};  // the workspace's size, and the barrier
};

}  // namespace medusa::emulator::ptx
