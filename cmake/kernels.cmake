# medusa_add_image(<target> SOURCE <file.cu> SYMBOL <name> [KIND fatbin|cubin|ptx]
#                  [ARCHITECTURE <sm>] [OPTIONS <nvcc options>...] [DEPENDS <files>...])
#
# Compiles CUDA C++ and makes a static library that holds the result, followed by a zero byte, as
#
#     extern "C" const unsigned char <name>[];
#     extern "C" const unsigned long long <name>_size;
#
# A fatbin holds PTX for compute_80, which the emulator runs and any later GPU compiles, and
# machine code for each of MEDUSA_GPU_ARCHITECTURES.

set(MEDUSA_GPU_ARCHITECTURES "90" CACHE STRING "GPUs that get machine code besides the PTX")

function(medusa_add_image target)
  cmake_parse_arguments(arg "" "SOURCE;SYMBOL;KIND;ARCHITECTURE" "OPTIONS;DEPENDS" ${ARGN})
  if(NOT arg_KIND)
    set(arg_KIND fatbin)
  endif()
  if(NOT arg_ARCHITECTURE)
    set(arg_ARCHITECTURE 80)
  endif()
  if(arg_KIND STREQUAL "fatbin")
    set(codes -gencode arch=compute_${arg_ARCHITECTURE},code=compute_${arg_ARCHITECTURE})
    foreach(sm IN LISTS MEDUSA_GPU_ARCHITECTURES)
      if(sm GREATER_EQUAL arg_ARCHITECTURE)
        list(APPEND codes -gencode arch=compute_${arg_ARCHITECTURE},code=sm_${sm})
      endif()
    endforeach()
  elseif(arg_KIND STREQUAL "ptx")
    set(codes -arch=compute_${arg_ARCHITECTURE})
  else()
    set(codes -arch=sm_${arg_ARCHITECTURE})
  endif()

  get_filename_component(source "${arg_SOURCE}" ABSOLUTE)
  set(image "${PROJECT_BINARY_DIR}/generated/${target}.${arg_KIND}")
  set(wrapper "${PROJECT_BINARY_DIR}/generated/${target}.c")
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/generated")
  add_custom_command(
    OUTPUT "${image}"
    COMMAND "${MEDUSA_NVCC}" --${arg_KIND} -std=c++17 ${codes} -I "${PROJECT_SOURCE_DIR}" ${arg_OPTIONS}
            "${source}" -o "${image}"
    DEPENDS "${source}" ${arg_DEPENDS}
    COMMENT "Compiling ${arg_SOURCE} to ${arg_KIND}"
    VERBATIM)
  configure_file("${PROJECT_SOURCE_DIR}/cmake/embedded_file.c.in" "${wrapper}" @ONLY)
  set_source_files_properties("${wrapper}" PROPERTIES OBJECT_DEPENDS "${image}")
  add_library(${target} STATIC "${wrapper}")
endfunction()
