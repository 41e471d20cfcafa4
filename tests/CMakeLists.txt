find_package(GTest REQUIRED)

# medusa_add_test(<name> SOURCES <files>... [LIBRARIES <targets>...] [DEPENDS <targets>...] [ON_DRIVER])
#
# One GoogleTest program is one CTest test. ON_DRIVER marks a program that calls the driver, or starts
# one that does: it runs on the emulator here, and on NVIDIA's driver in the GPU bundle.
function(medusa_add_test name)
  cmake_parse_arguments(arg "ON_DRIVER" "" "SOURCES;LIBRARIES;DEPENDS" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
  target_link_libraries(${name} PRIVATE medusa_test_support GTest::gmock GTest::gtest_main ${arg_LIBRARIES})
  target_compile_options(${name} PRIVATE -O0)
  if(arg_DEPENDS)
    add_dependencies(${name} ${arg_DEPENDS})
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
  if(arg_ON_DRIVER)
    add_dependencies(${name} medusa_emulator)
    set_tests_properties(${name} PROPERTIES LABELS driver ENVIRONMENT
                                            "LD_LIBRARY_PATH=${MEDUSA_EMULATOR_DIRECTORY}")
  endif()
endfunction()

include(runtime_programs.cmake)

add_subdirectory(support)
add_subdirectory(contract)
add_subdirectory(emulator/ptx)
add_subdirectory(emulator/driver)
add_subdirectory(emulator/nccl)
add_subdirectory(samples)
add_subdirectory(serialization)
add_subdirectory(cli)
add_subdirectory(runtime)
add_subdirectory(fuzz)
add_subdirectory(interpose)
add_subdirectory(gpu)
add_subdirectory(starts)
