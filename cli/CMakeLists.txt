# These programs spend their time in other programs and in serialization/, so their own code is optimised only
# lightly, which shortens the build.
add_compile_options(-O1)

# What the `medusa` command and the evaluation program both use.
add_library(medusa_cli_support STATIC environment.cpp installation.cpp leftovers.cpp output.cpp process_tree.cpp
                                      supervisor.cpp)
target_link_libraries(medusa_cli_support PUBLIC medusa_serialization)

# The comparison of two archives for `medusa verify`. It is a library so that tests can call it.
add_library(medusa_comparison STATIC compare_archives.cpp compare_graphs.cpp)
target_link_libraries(medusa_comparison PUBLIC medusa_cli_support)

# The start plan. It is a library so that tests can call its parts.
add_library(
  medusa_plan STATIC
  plan/cache_packing.cpp
  plan/cache_placing.cpp
  plan/companion.cpp
  plan/conditions.cpp
  plan/file_watch.cpp
  plan/following.cpp
  plan/known_caches.cpp
  plan/memory_room.cpp
  plan/parts.cpp
  plan/phases.cpp
  plan/planner.cpp
  plan/prefetch.cpp)
target_link_libraries(medusa_plan PUBLIC medusa_cli_support PRIVATE medusa_restore)

# A capture preloads this into every process, with or without a sanitizer's runtime.
add_library(medusa_open_log MODULE plan/open_log.c)
target_link_libraries(medusa_open_log PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(medusa_open_log PRIVATE -fno-sanitize=all)
target_link_options(medusa_open_log PRIVATE -fno-sanitize=all)
set_target_properties(medusa_open_log PROPERTIES OUTPUT_NAME medusa-files
                                                 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/medusa")

# The command puts these on PYTHONPATH.
set(startup_modules __init__.py bytecode.py collector.py loading.py pack.py results.py)
list(TRANSFORM startup_modules PREPEND _medusa_startup/)
list(APPEND startup_modules sitecustomize.py)
foreach(module IN LISTS startup_modules)
  configure_file("../python/startup/${module}" "${PROJECT_BINARY_DIR}/lib/medusa/python/${module}" COPYONLY)
endforeach()

add_executable(
  medusa_cli
  arguments.cpp
  assembly.cpp
  capture.cpp
  capture_lock.cpp
  check.cpp
  destination.cpp
  differences.cpp
  doctor.cpp
  fits.cpp
  inspect.cpp
  inspect_dot.cpp
  inspect_folder.cpp
  inspect_json.cpp
  main.cpp
  origin.cpp
  other_hosts.cpp
  probe.cpp
  proof.cpp
  ready_url.cpp
  run.cpp
  self_test/child.cpp
  self_test/redaction.cpp
  self_test/report.cpp
  self_test/self_test.cpp
  self_test/trial.cpp
  stage_groups.cpp
  stage_map.cpp
  start.cpp
  story.cpp
  summary.cpp
  unstaged.cpp
  verdict.cpp
  verify.cpp)
set_target_properties(medusa_cli PROPERTIES OUTPUT_NAME medusa)
target_link_libraries(medusa_cli PRIVATE medusa_comparison medusa_plan medusa_restore medusa::cli11 medusa::json ${CMAKE_DL_LIBS})
add_dependencies(medusa_cli medusa_open_log)
# Every start waits for `medusa run`, and loading a shared libstdc++ would be a large part of that wait.
if(NOT MEDUSA_SANITIZE)
  target_link_options(medusa_cli PRIVATE -static-libstdc++ -static-libgcc)
endif()
set_source_files_properties(arguments.cpp inspect_json.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(self_test/report.cpp self_test/trial.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The program that `medusa eval` runs. It is not called medusa-eval, which is its default folder for results.
if(MEDUSA_BUILD_EVALUATION)
  add_executable(medusa-evaluation eval/live.cpp eval/main.cpp eval/offline.cpp eval/options.cpp eval/shared.cpp)
  target_link_libraries(medusa-evaluation PRIVATE medusa_cli_support medusa_evaluation medusa::cli11 medusa::folded_code)
  target_compile_options(medusa-evaluation PRIVATE -O0)
endif()
