// The driver's settings that outlast a stage and that a restore does not repeat. They are read through the
// driver's getters at both ends of a stage, so it does not matter which call changed them, or whether the
// stage changed them for a while and put them back.
#pragma once

#include <map>

#include "runtime/driver/devices.hpp"

namespace medusa {

class driver_state {
 public:
  // Reads the settings of the calling thread, and of each GPU that has a context.
  explicit driver_state(const device_table& devices);

  // Names the first setting that differs, as in "the current context". A setting that the driver refused to
  // tell, or that belongs to a GPU which only one of the two states has, is left out.
  [[nodiscard]] std::optional<std::string> difference_from(const driver_state& earlier) const;

 private:
  struct setting {
    std::string_view name;
    std::optional<CUdevice> ordinal;  // nothing for a setting of the thread
    auto operator<=>(const setting&) const = default;
  };

  void read_thread();
  void read_gpu(CUdevice ordinal, CUcontext context);

  std::map<setting, std::uint64_t> values_;
};

}  // namespace medusa
