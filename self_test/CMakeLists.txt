# The self-test spends its time in the driver, so its own code is not optimised, which shortens the build.
add_compile_options(-O0)

set(shared_kernels "${CMAKE_CURRENT_SOURCE_DIR}/kernels.cuh")
medusa_add_image(self_test_fatbin SOURCE kernels.cu SYMBOL self_test_fatbin DEPENDS "${shared_kernels}")
medusa_add_image(self_test_ptx SOURCE kernels.cu SYMBOL self_test_ptx KIND ptx ARCHITECTURE 75
                 DEPENDS "${shared_kernels}")

# The driver contract tests use it too.
add_library(medusa_workbench STATIC workbench.cpp)
target_link_libraries(medusa_workbench PUBLIC medusa::cuda_driver)

add_executable(
  medusa_self_test
  code_contract.cpp
  engine.cpp
  graph_contract.cpp
  images.cpp
  main.cpp
  memory_contract.cpp
  node_checks.cpp
  rank_checks.cpp
  state_checks.cpp
  unstaged_checks.cpp)
set_target_properties(medusa_self_test PROPERTIES OUTPUT_NAME self-test RUNTIME_OUTPUT_DIRECTORY
                                                                        "${PROJECT_BINARY_DIR}/lib/medusa")
target_link_libraries(medusa_self_test PRIVATE medusa_workbench medusa_evidence medusa::api self_test_fatbin
                                               self_test_ptx)
