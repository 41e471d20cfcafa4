// The four ways to start an engine, under the paper's names.
#pragma once

#include <array>
#include <string_view>

namespace medusa::eval {

inline constexpr std::string_view sync_mode = "sync";
inline constexpr std::string_view async_mode = "async";
inline constexpr std::string_view eager_mode = "without_cuda_graph";
inline constexpr std::string_view restored_mode = "with_cuda_graph";
inline constexpr std::array all_modes{sync_mode, async_mode, eager_mode, restored_mode};

}  // namespace medusa::eval
