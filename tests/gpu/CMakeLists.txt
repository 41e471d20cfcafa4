# On a GPU the program holds NVIDIA's runtime. For the emulator, the same object is linked to the stand-in.
medusa_add_runtime_program(gemm_program gemm_program.cu)
add_executable(gemm_shared_runtime "${CMAKE_CURRENT_BINARY_DIR}/gemm_program.o")
set_target_properties(gemm_shared_runtime PROPERTIES LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY
                                                                         "${MEDUSA_TEST_DIRECTORY}")
target_link_libraries(gemm_shared_runtime PRIVATE "-L${MEDUSA_EMULATOR_DIRECTORY}" -l:libcudart.so.13
                                                  ${CMAKE_DL_LIBS})
add_dependencies(gemm_shared_runtime gemm_program medusa_emulator_runtime medusa_emulator_cublas)
medusa_add_test(cublas_test ON_DRIVER SOURCES cublas_test.cpp DEPENDS gemm_shared_runtime medusa medusa_cli)
set_tests_properties(cublas_test PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")

# The bundle's runner itself. Its faulty program is outside libexec/tests, which the bundle takes.
add_executable(faulty_program faulty_program.cpp)
target_link_libraries(faulty_program PRIVATE GTest::gtest_main)
target_compile_options(faulty_program PRIVATE -O0)
set_target_properties(faulty_program PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/libexec")
add_custom_target(bundle_test DEPENDS faulty_program)
add_test(NAME bundle_test COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/bundle_test.py" "${PROJECT_BINARY_DIR}")
