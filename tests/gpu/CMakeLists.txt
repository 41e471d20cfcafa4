# Tests that need a GPU. They are compiled everywhere, and run by the GPU bundle.
medusa_add_runtime_program(gemm_program gemm_program.cu)
medusa_add_test(cublas_test ON_DRIVER SOURCES cublas_test.cpp DEPENDS gemm_program medusa medusa_cli)
set_tests_properties(cublas_test PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")
