// One description for all of the driver's copies and fills, whether calls or graph nodes. It makes no CUDA
// call.
#pragma once

#include <cuda.h>

#include "support/range_set.hpp"

namespace medusa {

// The source or the destination of a transfer. The fields are those of CUDA_MEMCPY3D.
struct transfer_side {
  CUmemorytype type{};     // zero for the source of a fill
  std::uint64_t base = 0;  // the address that the program gave; zero for a CUDA array
  std::uint64_t pitch = 0;
  std::uint64_t height = 0;
  std::uint64_t x = 0;
  std::uint64_t y = 0;
  std::uint64_t z = 0;

  [[nodiscard]] std::uint64_t slice_pitch() const { return pitch * height; }
  [[nodiscard]] std::uint64_t first_byte() const { return base + z * slice_pitch() + y * pitch + x; }
};

// A copy or a fill of `depth` slices of `height` rows of `width` bytes.
struct transfer {
  transfer_side to;
  transfer_side from;
  std::uint64_t width = 0;
  std::uint64_t height = 1;
  std::uint64_t depth = 1;

  [[nodiscard]] bool is_empty() const { return width == 0 || height == 0 || depth == 0; }
  // The addresses from a side's base to the last byte that the transfer touches there. The size is UINT64_MAX
  // if it would overflow. The transfer must not be empty.
  [[nodiscard]] range reach(const transfer_side& side) const;
};

// The driver's calls give device and unified addresses as numbers, and host addresses as pointers.
[[nodiscard]] transfer_side side_at(CUdeviceptr address);
[[nodiscard]] transfer_side side_at(const void* pointer);
[[nodiscard]] transfer_side side_at(CUarray array);

[[nodiscard]] transfer fill_of(CUdeviceptr to, std::uint64_t element_size, std::uint64_t width,
                               std::uint64_t height = 1, std::uint64_t pitch = 0);

[[nodiscard]] transfer transfer_of(const CUDA_MEMCPY2D& copy);
[[nodiscard]] transfer transfer_of(const CUDA_MEMCPY3D& copy);
[[nodiscard]] transfer transfer_of(const CUDA_MEMCPY3D_PEER& copy);
[[nodiscard]] transfer transfer_of(const CUDA_MEMSET_NODE_PARAMS& fill);
// A batched copy to or from an array counts in the array's elements, which this takes for single bytes.
[[nodiscard]] transfer transfer_of(const CUDA_MEMCPY3D_BATCH_OP& copy);
// Empty unless the node is a copy or a fill.
[[nodiscard]] transfer transfer_of(const CUgraphNodeParams& node);

}  // namespace medusa
