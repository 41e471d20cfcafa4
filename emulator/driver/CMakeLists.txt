# medusa/emulator.h, for tests.
add_library(medusa_emulator_api INTERFACE)
target_include_directories(medusa_emulator_api INTERFACE "${PROJECT_SOURCE_DIR}/emulator/include")

add_library(
  medusa_emulator SHARED
  address_space.cpp
  allocation.cpp
  arena.cpp
  batch_copy.cpp
  calls.cpp
  capture.cpp
  context.cpp
  cubin.cpp
  device.cpp
  errors.cpp
  exports.cpp
  fork.cpp
  function.cpp
  graph.cpp
  graph_exec.cpp
  graph_nodes.cpp
  graph_update.cpp
  image.cpp
  interprocess_event.cpp
  ipc.cpp
  launch.cpp
  memory_operations.cpp
  memory_pool.cpp
  module.cpp
  multicast.cpp
  objects.cpp
  old_versions.cpp
  physical_memory.cpp
  settings.cpp
  stream.cpp
  substitutes.cpp
  transfer.cpp
  virtual_memory.cpp)
target_link_libraries(medusa_emulator PRIVATE medusa_ptx medusa_emulator_api medusa::cuda_headers medusa::fmt
                                              medusa::zstd medusa::lz4 Threads::Threads)
# Kernels take the time, and they run in medusa_ptx.
target_compile_options(medusa_emulator PRIVATE -O1)
# Like NVIDIA's library, it binds its own symbols. It stays loaded because its threads outlive dlclose.
target_link_options(medusa_emulator PRIVATE -Wl,-Bsymbolic -Wl,-z,nodelete
                    "-Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(
  medusa_emulator
  PROPERTIES OUTPUT_NAME cuda
             SOVERSION 1
             LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_EMULATOR_DIRECTORY}"
             LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
