add_library(
  medusa_capture STATIC
  collective_log.cpp
  contents.cpp
  copy_map.cpp
  declaration_recorder.cpp
  driver_state.cpp
  graph_recorder.cpp
  kernel_nodes.cpp
  live_graph.cpp
  observations.cpp
  other_threads.cpp
  pointers.cpp
  recorder.cpp
  stage_memory.cpp
  stage_recorder.cpp
  stage_repair.cpp
  stage_tables.cpp
  verified_archive.cpp
  write_log.cpp)
target_link_libraries(medusa_capture PUBLIC medusa_evidence)
