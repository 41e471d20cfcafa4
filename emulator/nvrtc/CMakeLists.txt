# The wrapper needs NVIDIA's library under this name, which a PyTorch environment gives it. Here the name is
# only linked against, so this empty library and the wrapper stay off the emulator's library path.
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
add_library(medusa_emulator_nvrtc_name SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.c")
set_target_properties(medusa_emulator_nvrtc_name PROPERTIES OUTPUT_NAME nvrtc-nvidia SUFFIX .so.12
                                                            LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

add_library(medusa_emulator_nvrtc SHARED compile.c)
target_compile_definitions(medusa_emulator_nvrtc PRIVATE _GNU_SOURCE)
target_link_libraries(medusa_emulator_nvrtc PRIVATE medusa_emulator_nvrtc_name ${CMAKE_DL_LIBS})
target_link_options(medusa_emulator_nvrtc PRIVATE -Wl,--no-as-needed
                    "-Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(
  medusa_emulator_nvrtc
  PROPERTIES OUTPUT_NAME nvrtc
             SUFFIX .so.12
             SKIP_BUILD_RPATH ON
             LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_EMULATOR_DIRECTORY}/wrappers"
             LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
