set(llm_kernels "${PROJECT_SOURCE_DIR}/samples/llm/kernels")
foreach(name model all_reduce)
  medusa_add_image(medusa_ptx_${name}_image SOURCE "${llm_kernels}/${name}.cu" SYMBOL ptx_${name}_image KIND ptx
                   DEPENDS "${llm_kernels}/arguments.hpp" "${llm_kernels}/numbers.cuh")
endforeach()
medusa_add_image(medusa_ptx_kernels_image SOURCE kernels.cu SYMBOL ptx_kernels_image KIND ptx ARCHITECTURE 90)
medusa_add_image(medusa_ptx_programs_image SOURCE programs.cu SYMBOL ptx_programs_image KIND ptx
                 ARCHITECTURE 90 OPTIONS --fmad=false -lineinfo DEPENDS programs.hpp)
medusa_add_image(medusa_ptx_programs_debug_image SOURCE programs.cu SYMBOL ptx_programs_debug_image KIND ptx
                 OPTIONS --fmad=false -G DEPENDS programs.hpp)

add_library(medusa_ptx_harness STATIC harness.cpp)
target_link_libraries(medusa_ptx_harness PUBLIC medusa_ptx)
target_compile_options(medusa_ptx_harness PRIVATE -O0)

medusa_add_test(
  ptx_test
  SOURCES fault_test.cpp instruction_test.cpp matrix_test.cpp multimem_test.cpp program_test.cpp
          sample_kernel_test.cpp thread_test.cpp
  LIBRARIES medusa_ptx_harness medusa::cuda_headers medusa_ptx_all_reduce_image medusa_ptx_kernels_image
            medusa_ptx_model_image medusa_ptx_programs_debug_image medusa_ptx_programs_image)
set_tests_properties(ptx_test PROPERTIES ENVIRONMENT MEDUSA_EMULATOR_THREADS=4)
# The host's results are the reference, so its compiler may not fuse operations either.
set_source_files_properties(program_test.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

add_executable(ptx_speed EXCLUDE_FROM_ALL speed.cpp)
set_target_properties(ptx_speed PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
target_link_libraries(ptx_speed PRIVATE medusa_ptx_harness medusa_ptx_model_image)
