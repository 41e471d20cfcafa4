medusa_add_image(medusa_bare_cubin_image SOURCE images.cu SYMBOL bare_cubin KIND cubin ARCHITECTURE 90)
medusa_add_image(medusa_lineinfo_cubin_image SOURCE images.cu SYMBOL lineinfo_cubin KIND cubin ARCHITECTURE 90
                 OPTIONS -lineinfo)

medusa_add_test(
  emulator_driver_test ON_DRIVER
  SOURCES addresses_test.cpp controls_test.cpp entry_points_test.cpp images_test.cpp misbehaviour_test.cpp
          strictness_test.cpp untidy_test.cpp
  LIBRARIES medusa_driver_fixture medusa_emulator_api medusa::lz4 ${CMAKE_DL_LIBS}
            medusa_bare_cubin_image medusa_lineinfo_cubin_image)
set_source_files_properties(
  entry_points_test.cpp PROPERTIES COMPILE_DEFINITIONS
                                   "MEDUSA_NVIDIA_DRIVER_DIRECTORY=\"${MEDUSA_NVIDIA_DRIVER_DIRECTORY}\"")
# These tests are of the emulator alone, so they do not go to a GPU with the others.
set_tests_properties(emulator_driver_test PROPERTIES LABELS emulator)
