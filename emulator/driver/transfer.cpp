// Copies and fills. Every copy is a 3D one, and every fill a 2D one.

#include <algorithm>
#include <cstring>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/capture.hpp"
#include "emulator/driver/quirks.hpp"

namespace medusa::emulator {
namespace {

// A larger copy from pageable memory makes its caller wait, as it does when a GPU's staging buffer fills.
constexpr std::uint64_t staging_bytes = 1 << 20;

enum class timing { synchronous, asynchronous };
enum class route { plain, peer };

// The source or the destination of a copy.
struct side {
  [[nodiscard]] std::uint64_t row(std::uint64_t row_y, std::uint64_t row_z) const {
    return base + x + ((z + row_z) * height + y + row_y) * pitch;
  }

  CUmemorytype type;
  std::uint64_t base, x, y, z, pitch, height;
};

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

side source_of(const CUDA_MEMCPY3D& shape) {
  return {shape.srcMemoryType,
          shape.srcMemoryType == CU_MEMORYTYPE_HOST ? address_of(shape.srcHost) : shape.srcDevice,
          shape.srcXInBytes,
          shape.srcY,
          shape.srcZ,
          shape.srcPitch,
          shape.srcHeight};
}

side destination_of(const CUDA_MEMCPY3D& shape) {
  return {shape.dstMemoryType,
          shape.dstMemoryType == CU_MEMORYTYPE_HOST ? address_of(shape.dstHost) : shape.dstDevice,
          shape.dstXInBytes,
          shape.dstY,
          shape.dstZ,
          shape.dstPitch,
          shape.dstHeight};
}

bool is_empty(const CUDA_MEMCPY3D& shape) {
  return shape.WidthInBytes == 0 || shape.Height == 0 || shape.Depth == 0;
}

// Copy engines need no peer access, but they do need VMM access rights on one of the two devices.
bool may_transfer(const mapping& memory, const context& user, bool writing) {
  if (memory.kind == memory_kind::registered)
    return !writing || (memory.host_flags & CU_MEMHOSTREGISTER_READ_ONLY) == 0;
  if (memory.kind != memory_kind::mapped) return true;
  const auto& allowed = writing ? memory.writers : memory.readers;
  return allowed[user.device] || allowed[memory.device];
}

// A range lies in one allocation, or in adjacent VMM mappings.
void check_range(std::uint64_t begin, std::uint64_t size, const context& user, bool writing) {
  require(begin + size > begin, "the range wraps around");
  for (std::uint64_t next = begin; next < begin + size;) {
    const mapping* found = addresses().containing(next);
    require(found != nullptr, "part of the range is not allocated");
    require(found->kind == memory_kind::mapped || (next == begin && begin + size <= found->end()),
            "the range runs past its allocation");
    require(may_transfer(*found, user, writing), "the memory's access rights forbid it");
    next = found->end();
  }
}

// Returns whether the side is pageable memory.
bool check_side(const side& checked, const CUDA_MEMCPY3D& shape, const context& user, bool writing) {
  if (checked.type == CU_MEMORYTYPE_ARRAY) not_emulated("copies to and from arrays");
  require(checked.type >= CU_MEMORYTYPE_HOST && checked.type <= CU_MEMORYTYPE_UNIFIED, "unknown memory type");
  require((shape.Height == 1 && shape.Depth == 1) ||
              (checked.pitch >= checked.x + shape.WidthInBytes && checked.pitch <= INT32_MAX),
          "the pitch is less than a row, or too large");
  require(shape.Depth == 1 || checked.height >= checked.y + shape.Height, "the height is less than a slice");
  require(shape.Height <= UINT32_MAX && shape.Depth <= UINT32_MAX, "too many rows");
  const std::uint64_t begin = checked.row(0, 0);
  const std::uint64_t size = checked.row(shape.Height - 1, shape.Depth - 1) + shape.WidthInBytes - begin;
  const mapping* first = addresses().containing(begin);
  if (first == nullptr) {
    require(checked.type != CU_MEMORYTYPE_DEVICE && addresses().is_pageable(begin, size),
            "the address is not allocated");
    return true;
  }
  require(checked.type != CU_MEMORYTYPE_HOST || first->has_host_address(),
          "a device address is given as a host one");
  check_range(begin, size, user, writing);
  return false;
}

// Follows addresses to host bytes while a transfer runs, and keeps the memory that it is in alive.
class cursor {
 public:
  cursor(const context& user, bool pageable, bool writing)
      : user_(user), pageable_(pageable), writing_(writing) {}

  // Shortens `size` to what is contiguous.
  void seek(std::uint64_t address, std::uint64_t& size) {
    address_ = address;
    if (pageable_) return;
    if (address < begin_ || address >= end_) {
      const driver_lock lock;
      const mapping* found = addresses().containing(address);
      require(found != nullptr && found->memory && may_transfer(*found, user_, writing_),
              "a copy or fill reached a multicast address, or memory that has been freed or unmapped",
              CUDA_ERROR_ILLEGAL_ADDRESS);
      memory_ = found->memory;
      begin_ = found->begin;
      end_ = found->end();
    }
    size = std::min(size, end_ - address);
  }

  [[nodiscard]] std::byte* bytes(std::uint64_t size) const {
    return pageable_ ? reinterpret_cast<std::byte*>(address_)
                     : memory_->prepare(address_ - begin_, size, writing_);
  }

 private:
  const context& user_;
  bool pageable_;
  bool writing_;
  std::shared_ptr<physical_memory> memory_;
  std::uint64_t begin_ = 0;
  std::uint64_t end_ = 0;
  std::uint64_t address_ = 0;
};

void stage(copy_work& copy) {
  const side from = source_of(copy.shape);
  for (std::uint64_t z = 0; z < copy.shape.Depth; ++z) {
    for (std::uint64_t y = 0; y < copy.shape.Height; ++y) {
      const auto* row = reinterpret_cast<const std::byte*>(from.row(y, z));
      copy.staged.insert(copy.staged.end(), row, row + copy.shape.WidthInBytes);
    }
  }
}

bool host_can_see(std::uint64_t address) {
  const mapping* found = addresses().containing(address);
  return found == nullptr || found->has_host_address();
}

// PyTorch's allocator reports this of linear copies. Here it holds for every copy that is not a peer copy.
void check_crossing(const CUDA_MEMCPY3D& shape) {
  const mapping* target = addresses().containing(destination_of(shape).base);
  const mapping* source = addresses().containing(source_of(shape).base);
  if (!has(quirk::copies_need_access) || target == nullptr || source == nullptr ||
      target->has_host_address() || source->has_host_address() || target->device == source->device)
    return;
  const bool is_pushed = target->kind != memory_kind::mapped || target->writers[source->device];
  const bool is_pulled = source->kind != memory_kind::mapped || source->readers[target->device];
  require(is_pushed || is_pulled, "only a peer copy takes VMM memory to a device that has no access to it");
}

std::shared_ptr<copy_work> make_peer_copy(const CUDA_MEMCPY3D& shape, const std::shared_ptr<context>& user) {
  require(!is_empty(shape), "the copy is empty");
  require(shape.srcLOD == 0 && shape.dstLOD == 0 && shape.reserved0 == nullptr && shape.reserved1 == nullptr,
          "reserved fields must be 0");
  auto result = std::make_shared<copy_work>();
  result->shape = shape;
  result->user = user;
  result->from_pageable = check_side(source_of(shape), shape, *user, false);
  result->to_pageable = check_side(destination_of(shape), shape, *user, true);
  return result;
}

// Returns as early as "API synchronization behavior" in NVIDIA's documentation allows.
void copy(const CUDA_MEMCPY3D& shape, CUstream handle, timing when, route way = route::plain) {
  const auto target = stream_for_work(handle);
  if (when == timing::synchronous) refuse_if_capturing(*target);
  if (when == timing::synchronous) refuse_if_unsafe();
  if (way == route::plain) check_crossing(shape);
  if (is_empty(shape)) return;
  const auto transfer = make_peer_copy(shape, target->owner);
  if (target->capturing) return target->submit(transfer);
  const bool from_host = host_can_see(source_of(shape).row(0, 0));
  const bool to_host = host_can_see(destination_of(shape).row(0, 0));
  const bool staged =
      transfer->from_pageable && !to_host && shape.WidthInBytes * shape.Height * shape.Depth <= staging_bytes;
  if (staged && when == timing::synchronous) target->synchronize();
  if (staged) stage(*transfer);
  target->submit(transfer);
  const bool waits = transfer->from_pageable || transfer->to_pageable ||
                     (when == timing::synchronous && (from_host || to_host));
  if (waits && !staged) target->synchronize();
}

CUDA_MEMCPY3D line(CUmemorytype to_type, std::uint64_t to, CUmemorytype from_type, std::uint64_t from,
                   std::size_t size) {
  CUDA_MEMCPY3D shape{
      .srcMemoryType = from_type, .dstMemoryType = to_type, .WidthInBytes = size, .Height = 1, .Depth = 1};
  if (from_type == CU_MEMORYTYPE_HOST) {
    shape.srcHost = reinterpret_cast<const void*>(from);
  } else {
    shape.srcDevice = from;
  }
  if (to_type == CU_MEMORYTYPE_HOST) {
    shape.dstHost = reinterpret_cast<void*>(to);
  } else {
    shape.dstDevice = to;
  }
  return shape;
}

CUDA_MEMCPY3D unified(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  return line(CU_MEMORYTYPE_UNIFIED, to, CU_MEMORYTYPE_UNIFIED, from, size);
}

CUDA_MEMCPY3D upload(CUdeviceptr to, const void* from, std::size_t size) {
  return line(CU_MEMORYTYPE_DEVICE, to, CU_MEMORYTYPE_HOST, address_of(from), size);
}

CUDA_MEMCPY3D download(void* to, CUdeviceptr from, std::size_t size) {
  return line(CU_MEMORYTYPE_HOST, address_of(to), CU_MEMORYTYPE_DEVICE, from, size);
}

CUDA_MEMCPY3D on_device(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  return line(CU_MEMORYTYPE_DEVICE, to, CU_MEMORYTYPE_DEVICE, from, size);
}

// The fields that all of the driver's copy descriptions have.
template <class Shape>
CUDA_MEMCPY3D plane(const Shape& from) {
  return {.srcXInBytes = from.srcXInBytes,
          .srcY = from.srcY,
          .srcMemoryType = from.srcMemoryType,
          .srcHost = from.srcHost,
          .srcDevice = from.srcDevice,
          .srcPitch = from.srcPitch,
          .dstXInBytes = from.dstXInBytes,
          .dstY = from.dstY,
          .dstMemoryType = from.dstMemoryType,
          .dstHost = from.dstHost,
          .dstDevice = from.dstDevice,
          .dstPitch = from.dstPitch,
          .WidthInBytes = from.WidthInBytes,
          .Height = from.Height,
          .Depth = 1};
}

void check_peers(CUcontext to, CUcontext from) {
  find_context(to)->check();
  find_context(from)->check();
}

CUDA_MEMCPY3D between_peers(const CUDA_MEMCPY3D_PEER& from) {
  check_peers(from.dstContext, from.srcContext);
  CUDA_MEMCPY3D shape = plane(from);
  shape.srcZ = from.srcZ;
  shape.srcHeight = from.srcHeight;
  shape.dstZ = from.dstZ;
  shape.dstHeight = from.dstHeight;
  shape.Depth = from.Depth;
  return shape;
}

template <class Element>
void fill(CUdeviceptr to, std::size_t pitch, Element value, std::size_t width, std::size_t height,
          CUstream handle, timing when) {
  const auto target = stream_for_work(handle);
  if (when == timing::synchronous) refuse_if_capturing(*target);
  if (when == timing::synchronous) refuse_if_unsafe();
  if (width == 0 || height == 0) return;
  target->submit(make_fill({to, pitch, value, sizeof value, width, height}, target->owner));
  if (when == timing::synchronous && host_can_see(to)) target->synchronize();
}

// Writes one element, and then doubles what has been written.
void fill_bytes(std::byte* bytes, std::uint64_t size, unsigned value, unsigned element_size) {
  if (element_size == 1) {
    std::memset(bytes, static_cast<int>(value), size);
    return;
  }
  std::memcpy(bytes, &value, element_size);
  for (std::uint64_t done = element_size; done < size; done *= 2)
    std::memcpy(bytes + done, bytes, std::min(done, size - done));
}

}  // namespace

std::shared_ptr<copy_work> make_copy(const CUDA_MEMCPY3D& shape, const std::shared_ptr<context>& user) {
  check_crossing(shape);
  return make_peer_copy(shape, user);
}

shared_work make_fill(const CUDA_MEMSET_NODE_PARAMS& shape, const std::shared_ptr<context>& user) {
  const unsigned element = shape.elementSize;
  require(element == 1 || element == 2 || element == 4, "the element size must be 1, 2 or 4");
  require(shape.width != 0 && shape.height != 0, "the fill is empty");
  require(shape.width < 1ULL << 56 && shape.height <= UINT32_MAX, "the fill is too large");
  require(shape.dst % element == 0, "the address is not aligned to an element");
  require(shape.height == 1 || (shape.pitch >= shape.width * element && shape.pitch % element == 0 &&
                                shape.pitch <= INT32_MAX),
          "the pitch is less than a row, unaligned or too large");
  check_range(shape.dst, (shape.height - 1) * shape.pitch + shape.width * element, *user, true);
  auto result = std::make_shared<fill_work>();
  result->shape = shape;
  result->user = user;
  return result;
}

void copy_work::run(context& /*runner*/) const {
  side from = source_of(shape);
  if (!staged.empty())
    from = {CU_MEMORYTYPE_HOST, address_of(staged.data()), 0, 0, 0, shape.WidthInBytes, shape.Height};
  const side to = destination_of(shape);
  cursor reader(*user, from_pageable, false);
  cursor writer(*user, to_pageable, true);
  for (std::uint64_t z = 0; z < shape.Depth; ++z) {
    for (std::uint64_t y = 0; y < shape.Height; ++y) {
      for (std::uint64_t done = 0, size = 0; done < shape.WidthInBytes; done += size) {
        size = shape.WidthInBytes - done;
        reader.seek(from.row(y, z) + done, size);
        writer.seek(to.row(y, z) + done, size);
        const std::byte* source = reader.bytes(size);
        std::memmove(writer.bytes(size), source, size);
      }
    }
  }
}

void fill_work::run(context& /*runner*/) const {
  cursor writer(*user, false, true);
  const std::uint64_t row_bytes = shape.width * shape.elementSize;
  for (std::uint64_t y = 0; y < shape.height; ++y) {
    for (std::uint64_t done = 0, size = 0; done < row_bytes; done += size) {
      size = row_bytes - done;
      writer.seek(shape.dst + y * shape.pitch + done, size);
      fill_bytes(writer.bytes(size), size, shape.value, shape.elementSize);
    }
  }
}

namespace api {

using std::size_t;
using enum timing;

void memcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  copy(unified(to, from, size), nullptr, synchronous);
}
void memcpy_htod(CUdeviceptr to, const void* from, size_t size) {
  copy(upload(to, from, size), nullptr, synchronous);
}
void memcpy_dtoh(void* to, CUdeviceptr from, size_t size) {
  copy(download(to, from, size), nullptr, synchronous);
}
void memcpy_dtod(CUdeviceptr to, CUdeviceptr from, size_t size) {
  copy(on_device(to, from, size), nullptr, synchronous);
}
void memcpy_2d(const CUDA_MEMCPY2D* shape) { copy(plane(given(shape)), nullptr, synchronous); }
void memcpy_2d_unaligned(const CUDA_MEMCPY2D* shape) { memcpy_2d(shape); }
void memcpy_3d(const CUDA_MEMCPY3D* shape) { copy(given(shape), nullptr, synchronous); }
void memcpy_3d_peer(const CUDA_MEMCPY3D_PEER* shape) {
  copy(between_peers(given(shape)), nullptr, synchronous, route::peer);
}

void memcpy_peer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                 size_t size) {
  check_peers(to_context, from_context);
  copy(on_device(to, from, size), nullptr, synchronous, route::peer);
}

void memcpy_async(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream in) {
  copy(unified(to, from, size), in, asynchronous);
}
void memcpy_htod_async(CUdeviceptr to, const void* from, size_t size, CUstream in) {
  copy(upload(to, from, size), in, asynchronous);
}
void memcpy_dtoh_async(void* to, CUdeviceptr from, size_t size, CUstream in) {
  copy(download(to, from, size), in, asynchronous);
}
void memcpy_dtod_async(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream in) {
  copy(on_device(to, from, size), in, asynchronous);
}
void memcpy_2d_async(const CUDA_MEMCPY2D* shape, CUstream in) { copy(plane(given(shape)), in, asynchronous); }
void memcpy_3d_async(const CUDA_MEMCPY3D* shape, CUstream in) { copy(given(shape), in, asynchronous); }
void memcpy_3d_peer_async(const CUDA_MEMCPY3D_PEER* shape, CUstream in) {
  copy(between_peers(given(shape)), in, asynchronous, route::peer);
}

void memcpy_peer_async(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                       size_t size, CUstream in) {
  check_peers(to_context, from_context);
  copy(on_device(to, from, size), in, asynchronous, route::peer);
}

void memset_d8(CUdeviceptr to, unsigned char value, size_t count) {
  fill(to, 0, value, count, 1, nullptr, synchronous);
}
void memset_d16(CUdeviceptr to, unsigned short value, size_t count) {
  fill(to, 0, value, count, 1, nullptr, synchronous);
}
void memset_d32(CUdeviceptr to, unsigned value, size_t count) {
  fill(to, 0, value, count, 1, nullptr, synchronous);
}
void memset_d2d8(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height) {
  fill(to, pitch, value, width, height, nullptr, synchronous);
}
void memset_d2d16(CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t height) {
  fill(to, pitch, value, width, height, nullptr, synchronous);
}
void memset_d2d32(CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height) {
  fill(to, pitch, value, width, height, nullptr, synchronous);
}

void memset_d8_async(CUdeviceptr to, unsigned char value, size_t count, CUstream in) {
  fill(to, 0, value, count, 1, in, asynchronous);
}
void memset_d16_async(CUdeviceptr to, unsigned short value, size_t count, CUstream in) {
  fill(to, 0, value, count, 1, in, asynchronous);
}
void memset_d32_async(CUdeviceptr to, unsigned value, size_t count, CUstream in) {
  fill(to, 0, value, count, 1, in, asynchronous);
}
void memset_d2d8_async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height,
                       CUstream in) {
  fill(to, pitch, value, width, height, in, asynchronous);
}
void memset_d2d16_async(CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t height,
                        CUstream in) {
  fill(to, pitch, value, width, height, in, asynchronous);
}
void memset_d2d32_async(CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height,
                        CUstream in) {
  fill(to, pitch, value, width, height, in, asynchronous);
}

}  // namespace api
}  // namespace medusa::emulator
