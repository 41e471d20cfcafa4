# Two lists come from NVIDIA's headers: the statuses, and every function, so that any program links.
file(STRINGS "${MEDUSA_CUDA_INCLUDE}/driver_types.h" statuses REGEX "^ *cuda(Success|Error[A-Z])[A-Za-z0-9]* *=")
list(TRANSFORM statuses REPLACE "^ *([A-Za-z0-9]+).*" "STATUS(\\1)\n")
file(READ "${MEDUSA_CUDA_INCLUDE}/cuda_runtime_api.h" header)
string(REGEX MATCHALL "CUDARTAPI +cuda[A-Za-z0-9_]+|__CUDART_API_PT(SZ|DS)\\(cuda[A-Za-z0-9_]+" functions "${header}")
list(TRANSFORM functions REPLACE "^CUDARTAPI +(.*)" "FUNCTION(\\1)\n")
list(TRANSFORM functions REPLACE "^__CUDART_API_PTSZ\\((.*)" "FUNCTION(\\1_ptsz)\n")
list(TRANSFORM functions REPLACE "^__CUDART_API_PTDS\\((.*)" "FUNCTION(\\1_ptds)\n")
list(REMOVE_DUPLICATES functions)
foreach(list statuses functions)
  string(JOIN "" rows ${${list}})
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/cuda_runtime_${list}.def" CONTENT "${rows}")
endforeach()

add_library(
  medusa_emulator_runtime_objects OBJECT
  calls.cpp
  device.cpp
  driver.cpp
  graphs.cpp
  kernels.cpp
  memory.cpp
  not_emulated.cpp
  properties.cpp
  registry.cpp
  transfer.cpp)
target_include_directories(medusa_emulator_runtime_objects PRIVATE "${PROJECT_BINARY_DIR}/generated")
target_link_libraries(medusa_emulator_runtime_objects PUBLIC medusa::cuda_headers Threads::Threads
                                                             ${CMAKE_DL_LIBS})
target_compile_options(medusa_emulator_runtime_objects PUBLIC -O1)

# Each library has its own state and symbol version, as NVIDIA's do, so one process can hold both.
add_custom_target(medusa_emulator_runtime)
foreach(major 12 13)
  set(target medusa_emulator_runtime_${major})
  set(map "${CMAKE_CURRENT_BINARY_DIR}/exports_${major}.map")
  configure_file(exports.map.in "${map}" @ONLY)
  add_library(${target} SHARED exports.cpp)
  target_compile_definitions(${target} PRIVATE MEDUSA_RUNTIME_MAJOR=${major})
  target_link_libraries(${target} PRIVATE medusa_emulator_runtime_objects)
  target_link_options(${target} PRIVATE -Wl,-Bsymbolic -Wl,-z,nodelete "-Wl,--version-script=${map}")
  set_target_properties(
    ${target}
    PROPERTIES OUTPUT_NAME cudart
               SUFFIX .so.${major}
               LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_EMULATOR_DIRECTORY}"
               LINK_DEPENDS "${map}")
  add_dependencies(medusa_emulator_runtime ${target})
endforeach()
