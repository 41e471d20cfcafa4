// Lets copies between GPUs work on Medusa's memory as they do on cuMemAlloc's.
//
// The driver copies cuMemAlloc's memory from any GPU to any other, with or without peer access. Medusa's
// memory is mapped, and a plain copy of mapped memory fails unless the other GPU has access to it. Medusa
// makes a peer copy instead, which needs no access. Where the driver has no peer copy, as in a graph or a
// batch, Medusa gives the other GPU access to the buffer.
#pragma once

#include "runtime/memory/memory.hpp"
#include "runtime/memory/transfer.hpp"

namespace medusa {

class gpu_crossing {
 public:
  // Finds where the two sides lie. With one GPU in the machine it looks nothing up.
  gpu_crossing(memory_manager& memory, const device_table& devices, const transfer& work);

  // Whether the transfer is a copy between two GPUs that reads or writes Medusa's memory.
  [[nodiscard]] bool is_needed() const;
  // A peer copy names a context for each side, and pool memory and the program's own mappings have none.
  [[nodiscard]] bool has_contexts() const { return to_.context != nullptr && from_.context != nullptr; }
  // Makes the transfer as a peer copy. A null stream means the call that takes none.
  [[nodiscard]] CUresult copy_as_peers(CUstream stream) const;
  // Gives each of the two GPUs access to Medusa's buffer on the other, if the hardware allows it.
  void allow_access() const;
  // Any GPU may copy a buffer of another process, so this gives the current GPU access to such a side.
  void allow_imports() const;

 private:
  struct location {
    std::optional<CUdevice> ordinal;  // nothing unless it is device memory
    CUcontext context = nullptr;
    bool is_medusas = false;
    bool is_imported = false;
  };

  [[nodiscard]] location find_in_medusa(const device_table& devices, const transfer_side& side) const;
  [[nodiscard]] static location ask_driver(const transfer_side& side);

  memory_manager& memory_;
  const transfer& work_;
  location to_;
  location from_;
};

}  // namespace medusa
