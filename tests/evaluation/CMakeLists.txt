medusa_add_test(evaluation_test SOURCES files_test.cpp live_test.cpp simulator_test.cpp
  LIBRARIES medusa_evaluation DEPENDS medusa_cli)
target_compile_definitions(evaluation_test PRIVATE MEDUSA_FAKE_SERVER="${CMAKE_CURRENT_SOURCE_DIR}/fake_server.py")
