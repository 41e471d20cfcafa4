find_package(GTest REQUIRED)

# GoogleTest as one shared library, so that the GPU bundle does not hold a copy of it in each program.
file(CONFIGURE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/no_code.cpp" CONTENT "")
add_library(medusa_gtest SHARED "${CMAKE_CURRENT_BINARY_DIR}/no_code.cpp")
target_link_libraries(medusa_gtest PRIVATE -Wl,--whole-archive $<TARGET_FILE:GTest::gtest> $<TARGET_FILE:GTest::gmock>
                                           -Wl,--no-whole-archive Threads::Threads)
set_target_properties(medusa_gtest PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")

# medusa_add_test(<name> SOURCES <files>... [LIBRARIES <targets>...] [DEPENDS <targets>...] [ON_DRIVER] [MOVABLE])
#
# One GoogleTest program is one CTest test. ON_DRIVER marks a program that calls the driver, or starts
# one that does: it runs on the emulator here, and on NVIDIA's driver in the GPU bundle. A MOVABLE program
# has GoogleTest built in, so that a copy of it runs in any folder.
function(medusa_add_test name)
  cmake_parse_arguments(arg "ON_DRIVER;MOVABLE" "" "SOURCES;LIBRARIES;DEPENDS" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
  if(arg_ON_DRIVER AND NOT arg_MOVABLE AND NOT MEDUSA_SANITIZE)
    target_link_libraries(${name} PRIVATE medusa_gtest)
  endif()
  target_link_libraries(${name} PRIVATE medusa_test_support GTest::gmock GTest::gtest_main ${arg_LIBRARIES})
  target_compile_options(${name} PRIVATE -O0)
  if(arg_DEPENDS)
    add_dependencies(${name} ${arg_DEPENDS})
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
  if(arg_ON_DRIVER)
    target_link_libraries(${name} PRIVATE medusa::folded_code)
    add_dependencies(${name} medusa_emulator)
    set_tests_properties(${name} PROPERTIES LABELS driver ENVIRONMENT
                                            "LD_LIBRARY_PATH=${MEDUSA_EMULATOR_DIRECTORY}")
  endif()
endfunction()

include(runtime_programs.cmake)

add_custom_target(layers_test)  # scripts/test builds the target that has a test's name
add_test(NAME layers_test COMMAND python3 "${CMAKE_CURRENT_SOURCE_DIR}/layers_test.py")

add_subdirectory(support)
add_subdirectory(contract)
add_subdirectory(emulator/ptx)
add_subdirectory(emulator/driver)
add_subdirectory(emulator/nccl)
add_subdirectory(emulator/cublas)
add_subdirectory(emulator/runtime)
add_subdirectory(samples)
add_subdirectory(serialization)
add_subdirectory(cli)
add_subdirectory(self_test)
add_subdirectory(evaluation)
add_subdirectory(runtime)
add_subdirectory(evidence)
add_subdirectory(restore)
add_subdirectory(fuzz)
add_subdirectory(interpose)
add_subdirectory(gpu)
add_subdirectory(starts)
add_subdirectory(benchmarks)
add_subdirectory(packaging)
add_subdirectory(docs)
