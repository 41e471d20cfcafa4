// The program's buffers that NCCL allocates, or that are registered with a communicator. All of this needs a
// driver_scope.
#pragma once

#include <list>

#include "emulator/nccl/driver.hpp"
#include "emulator/nccl/mesh.hpp"

namespace medusa::emulator::nccl {

// Memory from the VMM calls, which can be exported, and to which each peer GPU has access.
[[nodiscard]] CUdeviceptr allocate_shareable(std::size_t size);
void free_shareable(CUdeviceptr address);

enum class registration_kind { none, buffer, window };

class registered_buffers {
 public:
  // Both return the handle. A window is collective, and its handle is null if the ranks are on several hosts.
  [[nodiscard]] void* add_buffer(CUdeviceptr address, std::size_t size);
  [[nodiscard]] void* add_window(mesh& peers, CUdeviceptr address, std::size_t size, int flags);
  // A null handle is ignored.
  void remove(const void* handle, registration_kind kind);

  // A window counts before a buffer.
  [[nodiscard]] registration_kind kind_at(const void* pointer) const;

 private:
  struct registration {
    [[nodiscard]] void* handle() {
      return kind == registration_kind::window ? reinterpret_cast<void*>(window.handle) : this;
    }

    registration_kind kind = registration_kind::none;
    CUdeviceptr address = 0;
    std::size_t size = 0;
    owned<CUdeviceptr, &driver_table::free> window;  // a window's handle points at device memory
  };

  std::list<registration> all_;
};

}  // namespace medusa::emulator::nccl
