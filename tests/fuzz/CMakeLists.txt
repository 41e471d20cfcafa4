# medusa_add_fuzzer(<name> SOURCES <files>... [LIBRARIES <targets>...] [DEPENDS <targets>...]
#                   [SEEDS <files>...] [SEED_COMMAND <program and arguments>...] [RUNS <count>])
#
# A libFuzzer program, and a test that runs it for a fixed count from a fixed seed. Its first inputs
# are SEEDS and whatever SEED_COMMAND writes into the folder that it gets as its last argument.
#
# Only `scripts/test fuzz` builds these. Other builds list the sources so that clang-tidy reads them.
add_custom_target(fuzzers)

function(medusa_add_fuzzer name)
  cmake_parse_arguments(arg "" "RUNS" "SOURCES;LIBRARIES;DEPENDS;SEEDS;SEED_COMMAND" ${ARGN})
  if(NOT MEDUSA_SANITIZE MATCHES "fuzzer")
    add_library(${name} OBJECT EXCLUDE_FROM_ALL ${arg_SOURCES})
    target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
    return()
  endif()
  if(NOT arg_RUNS)
    set(arg_RUNS 50000)
  endif()
  add_executable(${name} ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name} ${arg_DEPENDS})

  set(folder "${PROJECT_BINARY_DIR}/fuzz/${name}")
  list(JOIN arg_SEEDS "|" seeds)
  list(JOIN arg_SEED_COMMAND "|" seed_command)
  add_test(NAME ${name}
           COMMAND "${CMAKE_COMMAND}" -DFUZZER=$<TARGET_FILE:${name}> "-DFOLDER=${folder}" "-DSEEDS=${seeds}"
                   "-DSEED_COMMAND=${seed_command}" -DRUNS=${arg_RUNS} -P
                   "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/run_fuzzer.cmake")
  set_tests_properties(${name} PROPERTIES LABELS fuzz TIMEOUT 900)
endfunction()

add_subdirectory(image)
add_subdirectory(archive)
