// cudaDeviceProp, in the layouts of CUDA 12 and 13.

#include "emulator/runtime/driver.hpp"
#include "emulator/runtime/version_12.hpp"

namespace medusa::emulator::runtime {
namespace {

int attribute_of(int device, int attribute) {
  int value = 0;
  DRIVER(cuDeviceGetAttribute, 2000)(&value, attribute, device);
  return value;
}

template <class Properties>
void describe(Properties& into, int device) {
  into = {};
  DRIVER(cuDeviceGetName, 2000)(&into.name[0], sizeof into.name, device);
  DRIVER(cuDeviceGetUuid, 11040)(&into.uuid, device);
  DRIVER(cuDeviceTotalMem, 3020)(&into.totalGlobalMem, device);
#define FIELD(type, name, attribute) into.name = attribute_of(device, CU_DEVICE_ATTRIBUTE_##attribute);
#define TRIPLE(name, attribute)        \
  for (int axis = 0; axis < 3; ++axis) \
    into.name[axis] = attribute_of(device, CU_DEVICE_ATTRIBUTE_##attribute + axis);
#define DROPPED(name, attribute) \
  if constexpr (requires { into.name; }) into.name = attribute_of(device, CU_DEVICE_ATTRIBUTE_##attribute);
#define ZEROS(name, count)
#include "emulator/runtime/properties.def"
}

}  // namespace

namespace api {

void get_device_properties(version_12::device_properties* properties, int device) {
  describe(given(properties), device);
}

void get_device_properties(cudaDeviceProp* properties, int device) {
  describe(given(properties), device);
  properties->deviceNumaId = attribute_of(device, CU_DEVICE_ATTRIBUTE_NUMA_ID);
  properties->hostNumaId = attribute_of(device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
}

}  // namespace api
}  // namespace medusa::emulator::runtime
