// What PyTorch and the engines ask NVML. The devices are the driver's, whatever CUDA_VISIBLE_DEVICES hides.
// They have no fabric, MIG or NUMA node. NVLink, if it is set, shows in the peer status alone.

#include <dlfcn.h>
#include <medusa/emulator.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "emulator/driver/errors.hpp"
#include "emulator/driver/identity.hpp"
#include "emulator/driver/settings.hpp"
#include "emulator/nvml/types.hpp"

namespace medusa::emulator::nvml {

struct device_tag {};

namespace {

const device_tag devices[max_devices] = {};
std::atomic<int> users = 0;

// Runs body(index) if NVML is initialised, the handle is a device's and no output is null.
template <class Body, class... Outputs>
status on_device(device_handle handle, const Body& body, const Outputs*... outputs) {
  if (users == 0) return status::uninitialized;
  if ((... || (outputs == nullptr))) return status::invalid_argument;
  for (int index = 0; index < settings().devices; ++index) {
    if (handle == &devices[index]) return body(index);
  }
  return status::invalid_argument;
}

template <class T, class Value>
status answer(T* output, const Value& value) {
  if (users == 0) return status::uninitialized;
  if (output == nullptr) return status::invalid_argument;
  *output = value;
  return status::success;
}

status answer_text(char* buffer, unsigned size, const std::string& text) {
  if (const status checked = answer(size == 0 ? nullptr : buffer, '\0'); checked != status::success)
    return checked;
  if (text.size() >= size) return status::insufficient_size;
  std::memcpy(buffer, text.c_str(), text.size() + 1);
  return status::success;
}

template <class Matches>
status find_device(const char* text, device_handle* handle, const Matches& matches) {
  if (users == 0) return status::uninitialized;
  if (text == nullptr) return status::invalid_argument;
  for (int index = 0; index < settings().devices; ++index) {
    if (matches(index)) return answer(handle, &devices[index]);
  }
  return status::not_found;
}

status lacks(device_handle handle) {
  return on_device(handle, [](int) { return status::not_supported; });
}

// Each process counts a device's memory by itself.
unsigned long long used_bytes(int index) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (driver == nullptr) return 0;
  const auto ask =
      reinterpret_cast<decltype(&medusa_emulator_used_bytes)>(dlsym(driver, "medusa_emulator_used_bytes"));
  const unsigned long long used = ask != nullptr ? ask(index) : 0;
  dlclose(driver);
  return used;
}

template <class Info>
status list_processes(device_handle handle, unsigned* count, Info* processes) {
  const auto list = [&](int index) {
    const unsigned long long used = used_bytes(index);
    const unsigned room = std::exchange(*count, used != 0 ? 1 : 0);
    if (room < *count) return status::insufficient_size;
    return used == 0 ? status::success : answer(processes, Info{static_cast<unsigned>(getpid()), used});
  };
  return on_device(handle, list, count);
}

// NVIDIA's driver branch for the emulated version of CUDA.
std::string driver_version() {
  constexpr std::pair<int, const char*> branches[] = {{13020, "595"}, {13010, "590"}, {13000, "580"},
                                                      {12090, "575"}, {12080, "570"}, {12060, "560"},
                                                      {12040, "550"}, {12000, "525"}};
  for (const auto& [cuda, branch] : branches) {
    if (settings().driver_version >= cuda) return std::string(branch) + ".00.00";
  }
  return "465.00.00";
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

status nvmlInit_v2() {
  if (!settings().problem.empty()) {
    report(settings().problem);
    return status::unknown;
  }
  ++users;
  return status::success;
}

status nvmlInit() { return nvmlInit_v2(); }
status nvmlInitWithFlags(unsigned /*flags*/) { return nvmlInit_v2(); }

status nvmlShutdown() {
  for (int before = users; before > 0;) {
    if (users.compare_exchange_weak(before, before - 1)) return status::success;
  }
  return status::uninitialized;
}

const char* nvmlErrorString(status result) {
  switch (result) {
    case status::success: return "Success";
    case status::uninitialized: return "Uninitialized";
    case status::invalid_argument: return "Invalid Argument";
    case status::not_supported: return "Not Supported";
    case status::not_found: return "Not Found";
    case status::insufficient_size: return "Insufficient Size";
    case status::version_mismatch: return "Argument Version Mismatch";
    default: return "Unknown Error";
  }
}

status nvmlSystemGetDriverVersion(char* text, unsigned size) {
  return answer_text(text, size, driver_version());
}
status nvmlSystemGetCudaDriverVersion(int* version) { return answer(version, settings().driver_version); }
status nvmlSystemGetCudaDriverVersion_v2(int* version) { return nvmlSystemGetCudaDriverVersion(version); }

status nvmlSystemGetNVMLVersion(char* text, unsigned size) {
  return answer_text(text, size, std::to_string(settings().driver_version / 1000) + "." + driver_version());
}

status nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, settings().devices); }

status nvmlDeviceGetHandleByIndex_v2(unsigned index, device_handle* handle) {
  const bool exists = index < static_cast<unsigned>(settings().devices);
  return answer(exists ? handle : nullptr, &devices[exists ? index : 0]);
}

status nvmlDeviceGetHandleByUUID(const char* uuid, device_handle* handle) {
  return find_device(uuid, handle, [&](int index) { return uuid_text(index) == uuid; });
}

status nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, device_handle* handle) {
  return find_device(bus_id, handle, [&](int index) {
    const std::string_view text = bus_id;
    char wanted[16];
    const int size = std::snprintf(wanted, sizeof wanted, ":%02x:00.0", pci_bus_of(index));
    const std::size_t after_domain = text.find_first_not_of('0');
    return after_domain == text.size() - size && strcasecmp(bus_id + after_domain, wanted) == 0;
  });
}

status nvmlDeviceGetIndex(device_handle handle, unsigned* result) {
  return on_device(handle, [&](int index) { return answer(result, index); });
}

status nvmlDeviceGetMinorNumber(device_handle handle, unsigned* result) {
  return nvmlDeviceGetIndex(handle, result);
}

status nvmlDeviceGetName(device_handle handle, char* text, unsigned size) {
  return on_device(handle, [&](int) { return answer_text(text, size, settings().name); });
}

status nvmlDeviceGetUUID(device_handle handle, char* text, unsigned size) {
  return on_device(handle, [&](int index) { return answer_text(text, size, uuid_text(index)); });
}

status nvmlDeviceGetCudaComputeCapability(device_handle handle, int* major, int* minor) {
  const auto split = [&](int) {
    *major = settings().architecture / 10;
    return answer(minor, settings().architecture % 10);
  };
  return on_device(handle, split, major);
}

status nvmlDeviceGetPciInfo_v3(device_handle handle, pci_info* info) {
  return on_device(handle, [&](int index) {
    pci_info found{.bus = static_cast<unsigned>(pci_bus_of(index))};
    std::snprintf(found.short_bus_id, sizeof found.short_bus_id, "0000:%02X:00.0", found.bus & 0xff);
    std::snprintf(found.bus_id, sizeof found.bus_id, "0000%s", found.short_bus_id);
    return answer(info, found);
  });
}

status nvmlDeviceGetMemoryInfo(device_handle handle, memory_info* info) {
  return on_device(handle, [&](int index) {
    const unsigned long long used = used_bytes(index);
    return answer(info, memory_info{settings().memory, settings().memory - used, used});
  });
}

status nvmlDeviceGetMemoryInfo_v2(device_handle handle, memory_info_v2* info) {
  const auto describe = [&](int index) {
    if (info->version != (sizeof *info | 2 << 24)) return status::version_mismatch;
    const unsigned long long used = used_bytes(index);
    return answer(info, memory_info_v2{info->version, settings().memory, 0, settings().memory - used, used});
  };
  return on_device(handle, describe, info);
}

status nvmlDeviceGetComputeRunningProcesses(device_handle handle, unsigned* count,
                                            process_info_v1* processes) {
  return list_processes(handle, count, processes);
}

status nvmlDeviceGetComputeRunningProcesses_v2(device_handle handle, unsigned* count,
                                               process_info* processes) {
  return list_processes(handle, count, processes);
}

status nvmlDeviceGetComputeRunningProcesses_v3(device_handle handle, unsigned* count,
                                               process_info* processes) {
  return list_processes(handle, count, processes);
}

status nvmlDeviceGetP2PStatus(device_handle from, device_handle to, peer_capability asked,
                              peer_status* result) {
  const bool is_supported = asked != peer_capability::nvlink || settings().nvlink;
  const peer_status found = is_supported ? peer_status::ok : peer_status::not_supported;
  return on_device(from, [&](int) { return on_device(to, [&](int) { return answer(result, found); }); });
}

status nvmlDeviceGetGpuFabricInfoV(device_handle handle, fabric_info* info) {
  return on_device(handle, [&](int) { return answer(&info->state, 0); }, info);
}

// The other parameters of these are never read.
status nvmlDeviceGetNvLinkState(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetNvLinkCapability(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetNvLinkRemoteDeviceType(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetNvLinkRemotePciInfo_v2(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetGpuFabricInfo(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetMigMode(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetNumaNodeId(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetMemoryAffinity(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetCpuAffinity(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetCpuAffinityWithinScope(device_handle handle) { return lacks(handle); }
status nvmlDeviceGetUtilizationRates(device_handle handle) { return lacks(handle); }
status nvmlSystemGetConfComputeState() { return users == 0 ? status::uninitialized : status::not_supported; }
status nvmlSystemGetConfComputeSettings() { return nvmlSystemGetConfComputeState(); }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace medusa::emulator::nvml
