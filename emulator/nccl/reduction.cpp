#include "emulator/nccl/reduction.hpp"

#include <nccl.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "emulator/nccl/errors.hpp"

namespace medusa::emulator::nccl {
namespace {

template <class Visitor>
auto with_type(int type, Visitor visit) {
  switch (type) {
    case ncclInt8: return visit(std::int8_t{});
    case ncclUint8: return visit(std::uint8_t{});
    case ncclInt32: return visit(std::int32_t{});
    case ncclUint32: return visit(std::uint32_t{});
    case ncclInt64: return visit(std::int64_t{});
    case ncclUint64: return visit(std::uint64_t{});
    case ncclFloat16: return visit(__half{});
    case ncclFloat32: return visit(float{});
    case ncclFloat64: return visit(double{});
    case ncclBfloat16: return visit(__nv_bfloat16{});
    case ncclFloat8e4m3: return visit(__nv_fp8_e4m3{});
    case ncclFloat8e5m2: return visit(__nv_fp8_e5m2{});
    default: throw failure(cause::argument, "no such data type");
  }
}

// Sums and products wrap around.
template <class T>
T reduce_integers(const T* first, std::size_t stride, int ranks, int op) {
  T result = *first;
  for (int rank = 1; rank < ranks; ++rank) {
    const T next = first[rank * stride];
    switch (op) {
      case ncclProd: __builtin_mul_overflow(result, next, &result); break;
      case ncclMax: result = next > result ? next : result; break;
      case ncclMin: result = next < result ? next : result; break;
      default: __builtin_add_overflow(result, next, &result);
    }
  }
  if (op != ncclAvg) return result;
  return static_cast<T>(
      result / static_cast<std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>>(ranks));
}

// An average scales each term first, so that the sum cannot overflow.
template <class T>
T reduce_floats(const T* first, std::size_t stride, int ranks, int op) {
  using wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
  const auto term = [&](int rank) {
    const T value = first[rank * stride];
    return op == ncclAvg ? T(static_cast<wide>(value) / static_cast<wide>(ranks)) : value;
  };
  T result = term(0);
  for (int rank = 1; rank < ranks; ++rank) {
    const auto so_far = static_cast<wide>(result);
    const auto next = static_cast<wide>(term(rank));
    switch (op) {
      case ncclProd: result = T(so_far * next); break;
      case ncclMax: result = T(std::fmax(so_far, next)); break;
      case ncclMin: result = T(std::fmin(so_far, next)); break;
      default: result = T(so_far + next);
    }
  }
  return result;
}

}  // namespace

std::size_t element_bytes(int type) {
  return with_type(type, [](auto element) { return sizeof element; });
}

void reduce(std::byte* arrays, std::size_t count, int ranks, int type, int op) {
  with_type(type, [&]<class T>(T) {
    T* const first = reinterpret_cast<T*>(arrays);
    for (std::size_t at = 0; at < count; ++at) {
      if constexpr (std::is_integral_v<T>) {
        first[at] = reduce_integers(first + at, count, ranks, op);
      } else {
        first[at] = reduce_floats(first + at, count, ranks, op);
      }
    }
  });
}

}  // namespace medusa::emulator::nccl
