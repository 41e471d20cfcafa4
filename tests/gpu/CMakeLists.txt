# Tests that need a GPU. They are compiled everywhere, and run by the GPU bundle.
medusa_add_runtime_program(gemm_program gemm_program.cu)
medusa_add_test(cublas_test ON_DRIVER SOURCES cublas_test.cpp DEPENDS gemm_program medusa medusa_cli)
set_tests_properties(cublas_test PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")

# The bundle's script itself. Its faulty program is outside libexec/tests, which the bundle takes.
add_executable(faulty_program faulty_program.cpp)
target_link_libraries(faulty_program PRIVATE GTest::gtest_main)
target_compile_options(faulty_program PRIVATE -O0)
set_target_properties(faulty_program PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/libexec")
medusa_add_test(bundle_test SOURCES bundle_test.cpp DEPENDS faulty_program)
target_compile_definitions(bundle_test PRIVATE MEDUSA_BUNDLE_SCRIPTS="${PROJECT_SOURCE_DIR}/scripts/bundle")
