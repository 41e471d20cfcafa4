# It reads the driver's settings itself: as with NVIDIA's library, using it does not initialise CUDA.
add_library(medusa_emulator_nvml SHARED nvml.cpp ../driver/errors.cpp ../driver/settings.cpp)
target_link_libraries(medusa_emulator_nvml PRIVATE medusa::cuda_headers medusa_emulator_api ${CMAKE_DL_LIBS})
target_compile_options(medusa_emulator_nvml PRIVATE -O1)
target_link_options(medusa_emulator_nvml PRIVATE -Wl,-Bsymbolic
                    "-Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(
  medusa_emulator_nvml
  PROPERTIES OUTPUT_NAME nvidia-ml
             SOVERSION 1
             LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_EMULATOR_DIRECTORY}"
             LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
