include(code/image.cmake)

add_library(
  medusa_runtime STATIC
  code/global_copies.cpp
  code/modules.cpp
  declarations.cpp
  diagnosis.cpp
  driver/address_prober.cpp
  driver/devices.cpp
  driver/driver.cpp
  driver/entry_points.cpp
  driver/objects.cpp
  graphs/live_nodes.cpp
  graphs/node_contexts.cpp
  graphs/stream_capture_gate.cpp
  identity.cpp
  memory/address_plan.cpp
  memory/backing.cpp
  memory/driver_memory.cpp
  memory/extents.cpp
  memory/free_space.cpp
  memory/gpu_crossing.cpp
  memory/mappings.cpp
  memory/memory.cpp
  memory/memory_baseline.cpp
  memory/stream_frees.cpp
  memory/transfer.cpp
  process.cpp
  ranks/block_socket.cpp
  ranks/collectives.cpp
  ranks/peers.cpp
  ranks/rank_wait.cpp
  ranks/ranks.cpp
  ranks/roll_call.cpp
  ranks/watchdog.cpp
  rows.cpp)
target_link_libraries(medusa_runtime PUBLIC medusa_serialization medusa_image medusa_support medusa::cuda_headers
                                            medusa::nccl_headers ${CMAKE_DL_LIBS})
