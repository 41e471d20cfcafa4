# What `medusa verify` compares with, apart so that tests can call it.
add_library(medusa_comparison STATIC compare_archives.cpp compare_graphs.cpp output.cpp)
target_link_libraries(medusa_comparison PUBLIC medusa_serialization)
target_compile_options(medusa_comparison PRIVATE -O1)

add_executable(
  medusa_cli
  arguments.cpp
  assembly.cpp
  capture.cpp
  check.cpp
  differences.cpp
  doctor.cpp
  eval.cpp
  eval_options.cpp
  inspect.cpp
  inspect_dot.cpp
  inspect_json.cpp
  installation.cpp
  main.cpp
  probe.cpp
  process_tree.cpp
  proof.cpp
  ready_url.cpp
  run.cpp
  stage_map.cpp
  start.cpp
  story.cpp
  summary.cpp
  supervisor.cpp
  unstaged.cpp
  verdict.cpp
  verify.cpp)
set_target_properties(medusa_cli PROPERTIES OUTPUT_NAME medusa)
target_link_libraries(medusa_cli PRIVATE medusa_comparison medusa_evaluation medusa_evidence medusa::cli11
                                         medusa::json ${CMAKE_DL_LIBS})
# The command's time goes to other programs and to serialization/, so its own code is built for a short build.
target_compile_options(medusa_cli PRIVATE -O1)
set_source_files_properties(arguments.cpp eval.cpp eval_options.cpp inspect_json.cpp PROPERTIES COMPILE_OPTIONS -O0)
