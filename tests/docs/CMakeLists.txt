# The manual's commands preload the library into Python and the shell, which have no sanitizer's runtime.
if(MEDUSA_SANITIZE)
  return()
endif()

set(MEDUSA_PROMETHEUS_DIRECTORY "" CACHE PATH "Where scripts/test has unpacked Prometheus; without it, docs_test skips")
add_custom_target(docs_test DEPENDS medusa medusa_cli medusa_self_test medusa_emulator medusa_emulator_nccl
                                    medusa-sample-llm medusa-sample-plain)
add_test(NAME docs_test COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/docs_test.py" --verbose)
set_tests_properties(
  docs_test PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77 ENVIRONMENT
                       "MEDUSA_BUILD_DIR=${PROJECT_BINARY_DIR};MEDUSA_TEST_PROMETHEUS=${MEDUSA_PROMETHEUS_DIRECTORY}")
