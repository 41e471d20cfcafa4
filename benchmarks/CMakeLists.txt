find_package(benchmark REQUIRED)

medusa_add_image(bench_image SOURCE kernels.cu SYMBOL bench_image DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/kernels.hpp")

add_library(bench_model STATIC model.cpp)
target_link_libraries(bench_model PUBLIC bench_image medusa::api medusa::cuda_driver medusa_support)
add_executable(bench_start start.cpp start_comparison.cpp start_graphs.cpp start_hooks.cpp)
target_link_libraries(bench_start PRIVATE bench_model)
add_executable(bench_unstaged_start unstaged_start.cpp)
target_link_libraries(bench_unstaged_start PRIVATE bench_model)
add_executable(bench_growth_start growth_start.cpp)
target_link_libraries(bench_growth_start PRIVATE bench_model)
add_executable(bench_ranks_start ranks_start.cpp)
target_link_libraries(bench_ranks_start PRIVATE bench_model medusa::nccl)

add_library(bench_empty MODULE empty.c)

add_library(bench_slow_storage MODULE plan/slow_storage.c)
target_link_libraries(bench_slow_storage PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(bench_slow_storage PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")

add_executable(medusa-bench experiments.cpp main.cpp runner.cpp)
target_link_libraries(medusa-bench PRIVATE benchmark::benchmark medusa_serialization)
add_dependencies(medusa-bench bench_start bench_unstaged_start bench_growth_start bench_ranks_start bench_empty
                 medusa medusa_cli medusa-sample-llm)

# These take long to optimize, and nothing that is timed runs in them.
set_source_files_properties(experiments.cpp main.cpp runner.cpp start.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_target_properties(
  bench_start bench_unstaged_start bench_growth_start bench_ranks_start bench_empty medusa-bench PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}" LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
