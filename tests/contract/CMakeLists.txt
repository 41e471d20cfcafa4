set(kernels "${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu")
set(shared_kernels "${PROJECT_SOURCE_DIR}/self_test/kernels.cuh")
medusa_add_image(contract_fatbin SOURCE "${kernels}" SYMBOL contract_fatbin OPTIONS -Xfatbin -compress-all
                 DEPENDS "${shared_kernels}")
medusa_add_image(contract_ptx SOURCE "${kernels}" SYMBOL contract_ptx KIND ptx DEPENDS "${shared_kernels}")
medusa_add_image(cluster_fatbin SOURCE cluster_kernels.cu SYMBOL cluster_fatbin ARCHITECTURE 90)
medusa_add_image(multicast_fatbin SOURCE multicast_kernels.cu SYMBOL multicast_fatbin ARCHITECTURE 90)

# The emulator's own tests use the fixture too.
add_library(medusa_driver_fixture STATIC fixture.cpp observations.cpp)
target_link_libraries(medusa_driver_fixture PUBLIC medusa_workbench medusa_test_support GTest::gtest
                                                   contract_fatbin contract_ptx)
target_compile_options(medusa_driver_fixture PRIVATE -O0)

add_library(medusa_contract_results OBJECT results_file.cpp)
target_link_libraries(medusa_contract_results PUBLIC medusa_driver_fixture PRIVATE medusa::json)
target_compile_options(medusa_contract_results PRIVATE -O0)

medusa_add_test(
  contract_test ON_DRIVER
  SOURCES addresses_test.cpp clients_test.cpp contexts_test.cpp interprocess_events_test.cpp
          graph_updates_test.cpp graphs_test.cpp memory_test.cpp modules_test.cpp
          streams_test.cpp two_gpus_test.cpp virtual_memory_test.cpp
  LIBRARIES medusa_contract_results)

target_sources(contract_test PRIVATE kernel_nodes_test.cpp multicast_test.cpp)
target_link_libraries(contract_test PRIVATE cluster_fatbin multicast_fatbin)

add_library(medusa_nccl_fixture STATIC nccl_fixture.cpp)
target_link_libraries(medusa_nccl_fixture PUBLIC medusa_driver_fixture medusa::nccl)
target_compile_options(medusa_nccl_fixture PRIVATE -O0)

medusa_add_test(nccl_contract_test ON_DRIVER SOURCES nccl_test.cpp LIBRARIES medusa_contract_results medusa_nccl_fixture)

add_custom_target(gpu_results_test DEPENDS contract_test nccl_contract_test medusa_emulator_nvml)
add_test(NAME gpu_results_test COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/gpu_results_test.py" "${PROJECT_BINARY_DIR}")
# AddressSanitizer keeps the low addresses for itself, so the emulator cannot show the quirks that need them.
if(MEDUSA_SANITIZE MATCHES "address")
  set_tests_properties(gpu_results_test PROPERTIES DISABLED ON)
endif()
