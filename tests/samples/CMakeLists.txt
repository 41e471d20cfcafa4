if(NOT MEDUSA_BUILD_SAMPLES)
  return()
endif()

add_library(medusa_sample_test_support STATIC engine.cpp model_folder.cpp)
target_link_libraries(medusa_sample_test_support PUBLIC medusa_llm_model medusa_test_support)
target_compile_options(medusa_sample_test_support PRIVATE -O0)

add_library(medusa_sample_reference STATIC reference.cpp)
target_link_libraries(medusa_sample_reference PUBLIC medusa_llm_model)

add_executable(all_reduce_check all_reduce_check.cpp)
set_target_properties(all_reduce_check PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
target_link_libraries(all_reduce_check PRIVATE medusa_llm_engine medusa_sample_test_support)

medusa_add_test(sample_model_test SOURCES model_test.cpp LIBRARIES medusa_sample_test_support)
medusa_add_test(sample_engine_test ON_DRIVER SOURCES engine_test.cpp server_test.cpp
  LIBRARIES medusa_sample_test_support medusa_sample_reference PkgConfig::httplib DEPENDS medusa-sample-llm)
medusa_add_test(sample_ranks_test ON_DRIVER SOURCES ranks_test.cpp
  LIBRARIES medusa_sample_test_support DEPENDS medusa-sample-llm all_reduce_check medusa::nccl)

add_library(sample_faults MODULE faults.cpp)
set_target_properties(sample_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
target_include_directories(sample_faults PRIVATE "${PROJECT_SOURCE_DIR}/emulator/include")
target_link_libraries(sample_faults PRIVATE medusa::api)

medusa_add_test(sample_restore_test ON_DRIVER SOURCES restore_test.cpp untidy_test.cpp
  LIBRARIES medusa_sample_test_support
  DEPENDS medusa medusa_cli medusa-sample-llm medusa-sample-all-reduce medusa_emulator_nccl sample_faults)
if(MEDUSA_SANITIZE)
  # The emulator is too slow here for long workloads. This test is the one with a loader thread.
  set_property(TEST sample_restore_test APPEND PROPERTY ENVIRONMENT "GTEST_FILTER=*on_another_thread*")
endif()
