medusa_add_test(
  emulator_cublas_test ON_DRIVER
  SOURCES products_test.cpp handle_test.cpp
  LIBRARIES medusa_driver_fixture medusa_emulator_api medusa::cublas ${CMAKE_DL_LIBS})
# These tests are of the stand-in alone, so they do not go to a GPU with the others.
set_tests_properties(emulator_cublas_test PROPERTIES LABELS emulator)
