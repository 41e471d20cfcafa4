find_library(MEDUSA_CUDART libcudart_static.a HINTS "${MEDUSA_CUDA_ROOT}" PATH_SUFFIXES lib64 lib REQUIRED)

# What `nvcc -cudart shared` links. As with the driver, a program's library path decides which one it gets.
add_library(medusa::cuda_runtime INTERFACE IMPORTED GLOBAL)
target_link_libraries(medusa::cuda_runtime INTERFACE medusa::cuda_headers "-L${MEDUSA_EMULATOR_DIRECTORY}"
                                                     "-l:libcudart.so.13")
add_dependencies(medusa::cuda_runtime medusa_emulator_runtime medusa_emulator)

# medusa_add_runtime_object(<variable> <file.cu> [OPTIONS <nvcc options>...] [DEPENDS <files>...])
#
# Compiles host and device code with nvcc, and sets the variable to the object file.
function(medusa_add_runtime_object variable source)
  cmake_parse_arguments(arg "" "" "OPTIONS;DEPENDS" ${ARGN})
  set(object "${CMAKE_CURRENT_BINARY_DIR}/${variable}.o")
  add_custom_command(
    OUTPUT "${object}"
    COMMAND "${MEDUSA_NVCC}" --compile -std=c++17 -O2 -arch=sm_80 -Xcompiler -fPIE -I "${PROJECT_SOURCE_DIR}" -I
            "${PROJECT_SOURCE_DIR}/include" ${arg_OPTIONS} "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${object}"
    DEPENDS "${source}" "${PROJECT_SOURCE_DIR}/include/medusa/medusa.h" ${arg_DEPENDS}
    COMMENT "Compiling ${source}"
    VERBATIM)
  set(${variable} "${object}" PARENT_SCOPE)
endfunction()

# medusa_add_runtime_program(<name> <file.cu> [SHARED])
#
# A test program that nvcc compiles. It holds NVIDIA's real runtime, and so needs a GPU to run kernels.
# With SHARED it loads libcudart.so.13, and runs on the emulator too.
function(medusa_add_runtime_program name source)
  cmake_parse_arguments(arg "SHARED" "" "" ${ARGN})
  medusa_add_runtime_object(${name} "${source}")
  add_executable(${name} "${${name}}")
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
  if(arg_SHARED)
    target_link_libraries(${name} PRIVATE medusa::cuda_runtime Threads::Threads ${CMAKE_DL_LIBS})
  else()
    target_link_libraries(${name} PRIVATE "${MEDUSA_CUDART}" Threads::Threads ${CMAKE_DL_LIBS} rt)
  endif()
endfunction()
