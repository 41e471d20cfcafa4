medusa_add_image(emulator_cublas_ptx SOURCE kernels.cu SYMBOL emulator_cublas_ptx KIND ptx
                 DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/arguments.hpp")

add_library(emulator_cublas_core STATIC handle.cpp product.cpp ../nccl/driver.cpp)
target_link_libraries(emulator_cublas_core PUBLIC emulator_cublas_ptx medusa::cuda_headers ${CMAKE_DL_LIBS})
# Callers' enumerations are checked, so they may hold any value.
target_compile_options(emulator_cublas_core PUBLIC -O1 -fno-sanitize=enum)

# Makes lib<name>.so.12 and lib<name>.so.13 from one set of objects. They export each function that the
# HEADERS declare, and the UNDECLARED ones that NVIDIA's other libraries import.
function(add_cublas_libraries name)
  cmake_parse_arguments(arg "" "" "SOURCES;HEADERS;UNDECLARED" ${ARGN})
  set(functions ${arg_UNDECLARED})
  foreach(header IN LISTS arg_HEADERS)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${MEDUSA_CUDA_INCLUDE}/${header}")
    file(READ "${MEDUSA_CUDA_INCLUDE}/${header}" text)
    string(REGEX MATCHALL "CUBLASWINAPI[ \n]+cublas[A-Za-z0-9_]+" declared "${text}")
    list(TRANSFORM declared REPLACE "^CUBLASWINAPI[ \n]+" "")
    list(APPEND functions ${declared})
  endforeach()
  list(REMOVE_DUPLICATES functions)
  list(TRANSFORM functions REPLACE ".+" "REFUSE(\\0)")
  list(JOIN functions "\n" functions)
  configure_file(not_emulated.c.in ${name}_not_emulated.c @ONLY)

  add_library(emulator_${name}_calls OBJECT ${arg_SOURCES} "${CMAKE_CURRENT_BINARY_DIR}/${name}_not_emulated.c")
  target_link_libraries(emulator_${name}_calls PUBLIC emulator_cublas_core)
  set_target_properties(emulator_${name}_calls PROPERTIES C_VISIBILITY_PRESET default CXX_VISIBILITY_PRESET default)

  foreach(major 12 13)
    set(target medusa_emulator_${name}_${major})
    set(stem "${CMAKE_CURRENT_BINARY_DIR}/${name}_${major}")
    file(CONFIGURE OUTPUT "${stem}.map" CONTENT "lib${name}.so.${major} { global: cublas*; local: *; };\n")
    file(CONFIGURE OUTPUT "${stem}.c" CONTENT "const int emulator_cublas_major = ${major};\n")
    add_library(${target} SHARED "${stem}.c")
    target_link_libraries(${target} PRIVATE emulator_${name}_calls)
    # It stays loaded because the driver reads the kernels from it when it first needs them.
    target_link_options(${target} PRIVATE -Wl,-Bsymbolic -Wl,-z,nodelete
                        "-Wl,--version-script=${stem}.map")
    set_target_properties(
      ${target}
      PROPERTIES OUTPUT_NAME ${name}
                 SUFFIX .so.${major}
                 LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_EMULATOR_DIRECTORY}"
                 LINK_DEPENDS "${stem}.map")
    add_dependencies(medusa_emulator_cublas ${target})
  endforeach()
endfunction()

add_custom_target(medusa_emulator_cublas)
add_cublas_libraries(cublas SOURCES blas_api.cpp handle_api.cpp HEADERS cublas_api.h cublas.h cublasXt.h
                     UNDECLARED cublasSetEnvironmentMode)
add_cublas_libraries(cublasLt SOURCES descriptors.cpp matmul_api.cpp HEADERS cublasLt.h)

# For programs that call cuBLAS directly. As with the driver, their library path decides which one they get.
add_library(medusa::cublas INTERFACE IMPORTED GLOBAL)
target_link_libraries(medusa::cublas INTERFACE medusa::cuda_headers "-L${MEDUSA_EMULATOR_DIRECTORY}"
                                               "-l:libcublas.so.13" "-l:libcublasLt.so.13")
add_dependencies(medusa::cublas medusa_emulator_cublas)
