include(image.cmake)

add_library(
  medusa_runtime STATIC
  address_plan.cpp
  backing.cpp
  block_socket.cpp
  capture_gate.cpp
  collectives.cpp
  declarations.cpp
  devices.cpp
  diagnosis.cpp
  driver.cpp
  driver_memory.cpp
  global_copies.cpp
  identity.cpp
  libraries.cpp
  live_nodes.cpp
  mappings.cpp
  memory.cpp
  modules.cpp
  objects.cpp
  peers.cpp
  process.cpp
  ranks.cpp)
target_link_libraries(medusa_runtime PUBLIC medusa_serialization medusa_image medusa_support medusa::cuda_headers
                                            medusa::nccl_headers ${CMAKE_DL_LIBS})
