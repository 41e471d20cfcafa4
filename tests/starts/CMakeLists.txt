set(kernels SOURCE kernels.cu DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/kernels.hpp")
medusa_add_image(starts_fatbin SYMBOL starts_fatbin ${kernels})
medusa_add_image(starts_rebuilt_fatbin SYMBOL starts_rebuilt_fatbin OPTIONS -DFACTOR=33 ${kernels})
medusa_add_image(starts_ptx SYMBOL starts_ptx KIND ptx ${kernels})
medusa_add_image(effects_fatbin SYMBOL effects_fatbin SOURCE effects_kernels.cu
                 DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/kernels.hpp")

foreach(version starts starts_rebuilt)
  add_library(${version}_plugin MODULE plugin.cpp)
  target_compile_definitions(${version}_plugin PRIVATE IMAGE=${version}_fatbin)
  target_link_libraries(${version}_plugin PRIVATE ${version}_fatbin)
  set_target_properties(${version}_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
endforeach()

add_library(medusa_scenario STATIC describe_graph.cpp program.cpp scenario.cpp)
target_link_libraries(medusa_scenario PUBLIC medusa::api medusa::cuda_driver medusa_test_support GTest::gmock starts_fatbin
                                             starts_rebuilt_fatbin starts_ptx PRIVATE medusa::json)
target_compile_options(medusa_scenario PRIVATE -O0)
add_dependencies(medusa_scenario medusa medusa_cli)

medusa_add_test(
  starts_test ON_DRIVER MOVABLE
  SOURCES arguments_test.cpp conditions_test.cpp drift_test.cpp effects_test.cpp faults_test.cpp later_stages_test.cpp memory_test.cpp modules_test.cpp nodes_test.cpp
          property_test.cpp timeline_test.cpp
  LIBRARIES medusa_scenario effects_fatbin medusa::json
  DEPENDS starts_plugin starts_rebuilt_plugin)
medusa_add_test(
  evidence_starts_test ON_DRIVER
  SOURCES answers_test.cpp comparison_test.cpp last_release_test.cpp probe_test.cpp
  LIBRARIES medusa_scenario medusa::json)
medusa_add_test(
  guest_starts_test ON_DRIVER
  SOURCES ending_test.cpp late_build_test.cpp memory_after_ready_test.cpp outputs_test.cpp
  LIBRARIES medusa_scenario)
medusa_add_test(growth_starts_test ON_DRIVER SOURCES growth_test.cpp LIBRARIES medusa_scenario)
medusa_add_test(transfer_starts_test ON_DRIVER SOURCES contexts_test.cpp normal_start_test.cpp transfers_test.cpp LIBRARIES medusa_scenario)
medusa_add_test(memory_starts_test ON_DRIVER SOURCES backing_test.cpp multicast_test.cpp numbers_test.cpp
                LIBRARIES medusa_scenario multicast_fatbin)
medusa_add_test(real_graphs_test ON_DRIVER SOURCES real_graphs.cpp real_graphs_test.cpp LIBRARIES medusa_scenario)
medusa_add_test(rank_starts_test ON_DRIVER SOURCES interprocess_events_test.cpp ipc_test.cpp LIBRARIES medusa_scenario)
medusa_add_test(quirk_starts_test ON_DRIVER SOURCES quirks_test.cpp LIBRARIES medusa_scenario cluster_fatbin)
# Apart, so that the tests above load on a machine without NCCL.
medusa_add_test(nccl_starts_test ON_DRIVER SOURCES nccl_buffers_test.cpp nccl_test.cpp rank_failures_test.cpp
                LIBRARIES medusa_scenario medusa::nccl)
medusa_add_test(unstaged_starts_test ON_DRIVER SOURCES unstaged_graphs_test.cpp unstaged_process_test.cpp
                LIBRARIES medusa_scenario)
if(MEDUSA_BUILD_SAMPLES)
  medusa_add_test(plain_sample_test ON_DRIVER SOURCES plain_sample_test.cpp
                  DEPENDS medusa medusa_cli medusa-sample-plain)
endif()
