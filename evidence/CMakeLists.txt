add_library(
  medusa_evidence STATIC
  digests.cpp
  globals.cpp
  graph_reading.cpp
  graph_witness.cpp
  inputs.cpp
  replay.cpp
  stage_watch.cpp
  state.cpp
  survey.cpp
  witness.cpp)
target_link_libraries(medusa_evidence PUBLIC medusa_runtime)
