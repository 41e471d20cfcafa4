# As `nvcc -cudart shared` builds it. The library path decides which libcudart.so.13 it gets.
set(object "${CMAKE_CURRENT_BINARY_DIR}/main.o")
add_custom_command(
  OUTPUT "${object}"
  COMMAND "${MEDUSA_NVCC}" --compile -cudart shared -std=c++17 -O2 -arch=sm_80 -Xcompiler -fPIE
          "${CMAKE_CURRENT_SOURCE_DIR}/main.cu" -o "${object}"
  DEPENDS main.cu
  COMMENT "Compiling the sample with no Medusa calls"
  VERBATIM)
add_executable(medusa-sample-plain "${object}")
set_target_properties(medusa-sample-plain PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(medusa-sample-plain PRIVATE "-L${MEDUSA_EMULATOR_DIRECTORY}" "-l:libcudart.so.13")
add_dependencies(medusa-sample-plain medusa_emulator_runtime medusa_emulator)
