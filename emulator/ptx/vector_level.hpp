// One source for each operation, compiled for several instruction sets and chosen at run time.
#pragma once

#include "emulator/ptx/program.hpp"

namespace medusa::emulator::ptx {

// `scalar` computes lane by lane, and is the reference that the others are tested against.
enum class vector_level : u8 { scalar, baseline, avx2, avx512 };

// The processor's best, or MEDUSA_EMULATOR_VECTOR if that is lower.
[[nodiscard]] vector_level chosen_vector_level();

template <class Operation>
[[gnu::flatten]] void run_baseline(const instruction& step, warp& w, u32 lanes) {
  Operation::run(step, w, lanes);
}

#if defined(__x86_64__)
template <class Operation>
[[gnu::flatten, gnu::target("avx2,fma,bmi,bmi2")]] void run_avx2(const instruction& step, warp& w,
                                                                 u32 lanes) {
  Operation::run(step, w, lanes);
}

template <class Operation>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma,bmi,bmi2")]] void run_avx512(
    const instruction& step, warp& w, u32 lanes) {
  Operation::run(step, w, lanes);
}
#endif

template <class Operation>
constexpr handler compiled_for([[maybe_unused]] vector_level level) {
#if defined(__x86_64__)
  if (level == vector_level::avx512) return run_avx512<Operation>;
  if (level == vector_level::avx2) return run_avx2<Operation>;
#endif
  return run_baseline<Operation>;
}

}  // namespace medusa::emulator::ptx
