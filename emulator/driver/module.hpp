// Loaded code. A module belongs to a context. A library belongs to none, and has a module in each
// context that has used it.
#pragma once

#include <map>

#include "emulator/driver/settings.hpp"
#include "emulator/driver/work.hpp"
#include "emulator/ptx/ptx.hpp"

namespace medusa::emulator {

// What the setters of a function's or a kernel's attributes and cache configuration change.
struct function_settings {
  std::optional<int> max_dynamic_shared_bytes;
  int carveout = CU_SHAREDMEM_CARVEOUT_DEFAULT;
  dimensions required_cluster{};
  int non_portable_clusters = 0;
  int cluster_policy = CU_CLUSTER_SCHEDULING_POLICY_DEFAULT;
  CUfunc_cache cache_config = CU_FUNC_CACHE_PREFER_NONE;
};

// A module's code and the addresses of its variables, which queued launches share.
struct placed_code {
  std::shared_ptr<const ptx::module> code;
  std::vector<std::uint64_t> variables;
  std::atomic<bool> unloaded = false;
};

struct kernel : object_of<object_kind::kernel, CUkernel> {
  [[nodiscard]] const ptx::kernel_info& info() const { return code->kernels()[index]; }

  CUlibrary home = nullptr;
  std::shared_ptr<const ptx::module> code;
  std::size_t index = 0;
  std::map<CUdevice, function_settings> settings;
};

struct function : object_of<object_kind::function, CUfunction> {
  [[nodiscard]] const ptx::kernel_info& info() const { return placed->code->kernels()[index]; }
  [[nodiscard]] function_settings settings_for(bool through_kernel) const;

  CUmodule home = nullptr;
  std::shared_ptr<placed_code> placed;
  std::size_t index = 0;
  std::shared_ptr<kernel> origin;  // null unless the module is a library's
  function_settings settings;
  std::map<CUfunction_attribute, int> own_attributes;  // those that have been set on the function itself
  bool loaded = false;
};

[[nodiscard]] std::shared_ptr<function> function_in(const kernel& wanted,
                                                    const std::shared_ptr<context>& owner);

// Launches take a CUkernel in place of a CUfunction. Returns the function, and whether it was one.
[[nodiscard]] std::pair<std::shared_ptr<function>, bool> function_or_kernel(
    CUfunction handle, const std::shared_ptr<context>& user);

[[nodiscard]] int dynamic_shared_limit(const ptx::kernel_info& info, const function_settings& chosen);
[[nodiscard]] dimensions required_cluster(const ptx::kernel_info& info, const function_settings& chosen);
[[nodiscard]] int blocks_that_fit(const ptx::kernel_info& info, int threads,
                                  std::size_t dynamic_shared_bytes);

}  // namespace medusa::emulator
