add_library(
  medusa_restore STATIC
  archive_choice.cpp
  checks.cpp
  collective_graph.cpp
  connections.cpp
  early_code.cpp
  graph_builder.cpp
  graph_description.cpp
  graph_library.cpp
  graph_preparer.cpp
  handed_graphs.cpp
  installation.cpp
  miss.cpp
  nodes.cpp
  prepared_graph.cpp
  prepared_stage.cpp
  read_ahead.cpp
  report.cpp
  restorer.cpp
  source.cpp
  stage_memo.cpp
  timeline.cpp
  trial.cpp
  unstaged_start.cpp
  watchdog.cpp)
target_link_libraries(medusa_restore PUBLIC medusa_evidence PRIVATE medusa::json)
