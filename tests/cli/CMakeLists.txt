add_executable(scripted_engine scripted_engine.cpp)
target_link_libraries(scripted_engine PRIVATE medusa_archive_samples)
add_executable(tiny_engine tiny_engine.cpp)
target_link_libraries(tiny_engine PRIVATE medusa::api medusa::cuda_driver)
add_library(disk_faults MODULE disk_faults.cpp)
target_link_libraries(disk_faults PRIVATE ${CMAKE_DL_LIBS})
# It stands before a sanitizer's runtime, and is called while that starts.
target_compile_options(disk_faults PRIVATE -fno-sanitize=all)
target_link_options(disk_faults PRIVATE -fno-sanitize=all)
foreach(target scripted_engine tiny_engine disk_faults)
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}"
                                             LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
endforeach()

add_library(medusa_cli_fixture STATIC fixture.cpp scripted.cpp)
target_link_libraries(medusa_cli_fixture PUBLIC medusa_archive_samples medusa_test_support GTest::gtest)
target_compile_options(medusa_cli_fixture PRIVATE -O0)

medusa_add_test(
  cli_test
  SOURCES capture_test.cpp command_words_test.cpp compare_test.cpp hosts_test.cpp inspect_test.cpp run_test.cpp
  LIBRARIES medusa_cli_fixture medusa_comparison medusa_restore medusa::json GTest::gmock
  DEPENDS medusa_cli medusa medusa_emulator scripted_engine tiny_engine disk_faults)
medusa_add_test(
  cli_plan_test
  SOURCES plan_test.cpp
  LIBRARIES medusa_cli_fixture medusa_plan
  DEPENDS medusa_cli medusa scripted_engine)
medusa_add_test(
  cli_engine_test ON_DRIVER
  SOURCES engine_test.cpp folder_test.cpp
  LIBRARIES medusa_cli_fixture
  DEPENDS medusa_cli medusa tiny_engine disk_faults)
