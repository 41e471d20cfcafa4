# medusa_add_runtime_program(<name> <file.cu>)
#
# A test program that nvcc compiles and that holds NVIDIA's real runtime. It needs a GPU to run kernels.
find_library(MEDUSA_CUDART libcudart_static.a HINTS "${MEDUSA_CUDA_ROOT}" PATH_SUFFIXES lib64 lib REQUIRED)

function(medusa_add_runtime_program name source)
  set(object "${CMAKE_CURRENT_BINARY_DIR}/${name}.o")
  add_custom_command(
    OUTPUT "${object}"
    COMMAND "${MEDUSA_NVCC}" --compile -std=c++17 -O2 -arch=sm_80 -Xcompiler -fPIE -I
            "${PROJECT_SOURCE_DIR}/include" "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${object}"
    DEPENDS "${source}" "${PROJECT_SOURCE_DIR}/include/medusa/medusa.h"
    COMMENT "Compiling ${source}"
    VERBATIM)
  add_executable(${name} "${object}")
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
  target_link_libraries(${name} PRIVATE "${MEDUSA_CUDART}" Threads::Threads ${CMAKE_DL_LIBS} rt)
endfunction()
