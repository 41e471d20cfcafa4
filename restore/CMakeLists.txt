add_library(
  medusa_restore STATIC
  archive/archive_choice.cpp
  archive/prepared_stage.cpp
  archive/read_ahead.cpp
  archive/source.cpp
  checking_start.cpp
  graphs/executable_graphs.cpp
  graphs/graph_builder.cpp
  graphs/nodes.cpp
  ranks/collective_graph.cpp
  ranks/connections.cpp
  ranks/watchdog.cpp
  reporting/destination.cpp
  reporting/miss.cpp
  reporting/report.cpp
  reporting/timeline.cpp
  restorer.cpp
  stages/checks.cpp
  stages/stage_applier.cpp
  stages/stage_memo.cpp
  unstaged/early_code.cpp
  unstaged/graph_description.cpp
  unstaged/graph_preparer.cpp
  unstaged/handed_graphs.cpp
  unstaged/prepared_graph.cpp
  unstaged/unstaged_start.cpp)
target_link_libraries(medusa_restore PUBLIC medusa_evidence PRIVATE medusa::json)
