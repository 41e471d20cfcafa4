# find_package(medusa) gives medusa::medusa: Medusa's headers, the cuda.h that they include, and dlopen.
# There is no library to link, because the headers look for the preloaded one at run time.

if(TARGET medusa::medusa)
  return()
endif()

get_filename_component(_medusa_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

# The project's own toolkit comes first, then the machine's, then NVIDIA's wheels beside Medusa's.
find_program(_medusa_nvcc nvcc)
mark_as_advanced(_medusa_nvcc)
set(_medusa_toolkits "")
if(_medusa_nvcc)
  get_filename_component(_medusa_toolkits "${_medusa_nvcc}" REALPATH)
  get_filename_component(_medusa_toolkits "${_medusa_toolkits}/../.." ABSOLUTE)
endif()
file(GLOB _medusa_wheels "${_medusa_prefix}/lib/python3*/*-packages/nvidia/cu*")
find_path(
  MEDUSA_CUDA_INCLUDE cuda.h
  HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CUDAToolkit_ROOT}
        $ENV{CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} ${_medusa_toolkits}
  PATHS /usr/local/cuda ${_medusa_wheels}
  PATH_SUFFIXES include targets/x86_64-linux/include
  DOC "The folder that holds cuda.h")

if(MEDUSA_CUDA_INCLUDE)
  add_library(medusa::medusa INTERFACE IMPORTED)
  set_target_properties(
    medusa::medusa PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${_medusa_prefix}/include;${MEDUSA_CUDA_INCLUDE}"
                              INTERFACE_LINK_LIBRARIES dl)
else()
  set(medusa_FOUND FALSE)
  set(medusa_NOT_FOUND_MESSAGE
      "Medusa's headers include cuda.h, which was not found. Set CUDAToolkit_ROOT to a CUDA toolkit's folder.")
endif()

unset(_medusa_prefix)
unset(_medusa_toolkits)
unset(_medusa_wheels)
