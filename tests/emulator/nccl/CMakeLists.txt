medusa_add_test(
  emulator_nccl_test ON_DRIVER
  SOURCES failures_test.cpp results_test.cpp
  LIBRARIES medusa_nccl_fixture medusa_emulator_api)
# These tests are of the stand-in alone, so they do not go to a GPU with the others.
set_tests_properties(emulator_nccl_test PROPERTIES LABELS emulator)
