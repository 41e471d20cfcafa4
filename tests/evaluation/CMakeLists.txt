if(NOT MEDUSA_BUILD_EVALUATION)
  return()
endif()

medusa_add_test(evaluation_test SOURCES files_test.cpp live_test.cpp simulator_test.cpp
  LIBRARIES medusa_evaluation DEPENDS medusa_cli medusa-evaluation)
target_compile_definitions(evaluation_test PRIVATE MEDUSA_FAKE_SERVER="${CMAKE_CURRENT_SOURCE_DIR}/fake_server.py")

if(MEDUSA_BUILD_SAMPLES)
  medusa_add_test(evaluation_sample_test ON_DRIVER SOURCES sample_test.cpp LIBRARIES medusa_evaluation
    DEPENDS medusa medusa_cli medusa-evaluation medusa-sample-llm medusa-sample-all-reduce)
endif()
