medusa_add_image(emulator_nccl_ptx SOURCE kernels.cu SYMBOL emulator_nccl_ptx KIND ptx
                 DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/staging.hpp")

add_library(
  medusa_emulator_nccl SHARED
  api.cpp
  buffers.cpp
  communicator.cpp
  driver.cpp
  exchange.cpp
  launch.cpp
  mesh.cpp
  reduction.cpp
  rendezvous.cpp
  settings.cpp
  sockets.cpp)
target_link_libraries(medusa_emulator_nccl PRIVATE emulator_nccl_ptx medusa::nccl_headers Threads::Threads
                                                   ${CMAKE_DL_LIBS})
target_compile_options(medusa_emulator_nccl PRIVATE -O1)
# It stays loaded because its threads, and graphs that call into it, outlive dlclose.
target_link_options(medusa_emulator_nccl PRIVATE -Wl,-Bsymbolic -Wl,-z,nodelete
                    "-Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(
  medusa_emulator_nccl
  PROPERTIES OUTPUT_NAME nccl
             SOVERSION 2
             LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_EMULATOR_DIRECTORY}"
             LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

# For programs that call NCCL directly. As with the driver, their library path decides which one they get.
add_library(medusa::nccl INTERFACE IMPORTED GLOBAL)
target_link_libraries(medusa::nccl INTERFACE medusa::nccl_headers "-L${MEDUSA_EMULATOR_DIRECTORY}"
                                             "-l:libnccl.so.2")
add_dependencies(medusa::nccl medusa_emulator_nccl)
