# It makes the emulator misbehave, so it is not for a GPU. There the self-test itself is run.
add_custom_target(self_test_test DEPENDS medusa medusa_cli medusa_self_test medusa_emulator medusa_emulator_nccl)
add_test(NAME self_test_test COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/self_test_test.py" "${PROJECT_BINARY_DIR}"
                                     "${MEDUSA_CUDA_ROOT}/bin/ptxas")
