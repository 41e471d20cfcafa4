// The part of NVML's interface that the stand-in has. The toolkit's wheels come without nvml.h.
#pragma once

namespace medusa::emulator::nvml {

enum class status {
  success = 0,
  uninitialized = 1,
  invalid_argument = 2,
  not_supported = 3,
  not_found = 6,
  insufficient_size = 7,
  version_mismatch = 25,
  unknown = 999,
};

using device_handle = const struct device_tag*;

struct memory_info {
  unsigned long long total, free, used;
};

struct memory_info_v2 {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

struct pci_info {
  char short_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

// How every version of nvmlGpuFabricInfoV_t starts.
struct fabric_info {
  unsigned version;
  unsigned char cluster[16];
  status outcome;
  unsigned clique;
  unsigned char state;  // 0: there is no fabric
};

struct process_info_v1 {
  unsigned process;
  unsigned long long used;
};

struct process_info {
  unsigned process;
  unsigned long long used;
  unsigned gpu_instance = ~0U, compute_instance = ~0U;
};

enum class peer_capability { read, write, nvlink, atomics, pci };
enum class peer_status { ok = 0, not_supported = 5 };

}  // namespace medusa::emulator::nvml
