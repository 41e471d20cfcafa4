medusa_add_runtime_object(runtime_kernels kernels.cu DEPENDS kernels.hpp)
medusa_add_runtime_object(runtime_per_thread per_thread.cu OPTIONS --default-stream per-thread DEPENDS kernels.hpp)

medusa_add_test(
  emulator_runtime_test ON_DRIVER
  SOURCES api_test.cpp stand_in_test.cpp "${runtime_kernels}" "${runtime_per_thread}"
  LIBRARIES medusa::cuda_runtime medusa_driver_fixture medusa_emulator_api ${CMAKE_DL_LIBS}
  DEPENDS medusa_emulator_nvml)
# On a GPU it needs NVIDIA's libcudart.so.13, which the bundle does not carry.
set_tests_properties(emulator_runtime_test PROPERTIES LABELS emulator)
