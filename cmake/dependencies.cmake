# Third-party libraries as targets. scripts/setup installs them.

find_package(Threads REQUIRED)

file(REAL_PATH "${MEDUSA_NVCC}" nvcc_path)
get_filename_component(MEDUSA_CUDA_ROOT "${nvcc_path}/../.." ABSOLUTE)
find_path(MEDUSA_CUDA_INCLUDE cuda.h HINTS "${MEDUSA_CUDA_ROOT}" PATH_SUFFIXES include
          targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include REQUIRED)
file(STRINGS "${MEDUSA_CUDA_INCLUDE}/cuda.h" cuda_version REGEX "^#define CUDA_VERSION ")
string(REGEX MATCH "[0-9]+" cuda_version "${cuda_version}")
if(cuda_version LESS 13000)
  message(FATAL_ERROR "Medusa builds with CUDA 13.0 or later, and ${MEDUSA_NVCC} is older. "
                      "scripts/setup installs a newer toolkit under build/.")
endif()

function(medusa_header_library target header)
  find_path(MEDUSA_INCLUDE_${target} ${header} REQUIRED)
  add_library(medusa::${target} INTERFACE IMPORTED)
  target_include_directories(medusa::${target} INTERFACE "${MEDUSA_INCLUDE_${target}}")
endfunction()

# A static library is linked with its symbols made local. That keeps it apart from an engine's own copy of the
# library. It also lets a distribution's build, which is compiled for executables, go into a shared library.
function(medusa_static_library target header)
  medusa_header_library(${target} ${header})
  find_library(MEDUSA_LIBRARY_${target} lib${target}.a REQUIRED)
  target_link_libraries(medusa::${target} INTERFACE "${MEDUSA_LIBRARY_${target}}")
  target_link_options(medusa::${target} INTERFACE -Wl,--exclude-libs,lib${target}.a)
endfunction()

add_library(medusa::cuda_headers INTERFACE IMPORTED)
target_include_directories(medusa::cuda_headers INTERFACE "${MEDUSA_CUDA_INCLUDE}")

# Only NCCL's header is needed: the library is found at run time, if the program has one.
find_path(MEDUSA_NCCL_INCLUDE nccl.h HINTS "${MEDUSA_NCCL_ROOT}/include" "${MEDUSA_CUDA_INCLUDE}")
if(NOT MEDUSA_NCCL_INCLUDE)
  message(FATAL_ERROR "Building Medusa needs nccl.h, from NCCL 2.28 or later. Set MEDUSA_NCCL_ROOT to the folder "
                      "that holds include/nccl.h. scripts/setup fetches it, and so does pip with build isolation.")
endif()
add_library(medusa::nccl_headers INTERFACE IMPORTED)
target_include_directories(medusa::nccl_headers INTERFACE "${MEDUSA_NCCL_INCLUDE}" "${MEDUSA_CUDA_INCLUDE}")

medusa_header_library(cli11 CLI/CLI.hpp)
medusa_header_library(json nlohmann/json.hpp)
medusa_header_library(protozero protozero/pbf_reader.hpp)
medusa_header_library(xxhash xxhash.h)
target_compile_definitions(medusa::xxhash INTERFACE XXH_INLINE_ALL)
medusa_static_library(zstd zstd.h)
medusa_static_library(lz4 lz4.h)

# fmt is compiled here, once, because distributions ship it only as a shared library.
medusa_header_library(fmt_headers fmt/format.h)
add_library(medusa_fmt STATIC cmake/fmt_instances.cpp)
# Without optimisation it calls ceil(), and libmedusa.so does not link the maths library.
target_compile_options(medusa_fmt PRIVATE -O2)
target_link_libraries(medusa_fmt PUBLIC medusa::fmt_headers)
add_library(medusa::fmt ALIAS medusa_fmt)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(medusa_fmt PRIVATE -fkeep-inline-functions -Wno-tsan)
else()
  # Clang cannot be told to keep inline functions, so there each file compiles what it uses.
  target_compile_definitions(medusa_fmt PUBLIC FMT_HEADER_ONLY=)
endif()

# Programs that call the driver link NVIDIA's way: against a library named libcuda.so.1, with no
# run path to it. Which one they get, NVIDIA's or the emulator, is decided when they start.
# Not every toolkit ships a stub, so they link against the emulator, or against a stub that is made from cuda.h.
add_library(medusa::cuda_driver INTERFACE IMPORTED)
if(MEDUSA_BUILD_EMULATOR)
  set(driver_folder "${MEDUSA_EMULATOR_DIRECTORY}")
  add_dependencies(medusa::cuda_driver medusa_emulator)
else()
  set(driver_folder "${PROJECT_BINARY_DIR}/generated/stub")
  file(READ "${MEDUSA_CUDA_INCLUDE}/cuda.h" header)
  string(REGEX MATCHALL "cu[A-Z][A-Za-z0-9_]+" functions "${header}")
  list(REMOVE_DUPLICATES functions)
  list(JOIN functions "(void) {}\nvoid " functions)
  file(CONFIGURE OUTPUT "${driver_folder}/stub.c" CONTENT "void ${functions}(void) {}\n")
  add_library(medusa_driver_stub SHARED "${driver_folder}/stub.c")
  target_compile_options(medusa_driver_stub PRIVATE -O0 -fvisibility=default)
  set_target_properties(medusa_driver_stub PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                                      LIBRARY_OUTPUT_DIRECTORY "${driver_folder}")
  add_dependencies(medusa::cuda_driver medusa_driver_stub)
endif()
target_link_libraries(medusa::cuda_driver INTERFACE medusa::cuda_headers "-L${driver_folder}" "-l:libcuda.so.1")

# Unoptimised programs hold many template instances with identical code. The gold linker can keep one copy of each,
# which makes such a program an eighth smaller, and keeps the GPU bundle within its limit.
include(CheckLinkerFlag)
check_linker_flag(CXX "-fuse-ld=gold;-Wl,--icf=safe" MEDUSA_HAS_GOLD)
add_library(medusa::folded_code INTERFACE IMPORTED)
if(MEDUSA_HAS_GOLD AND NOT MEDUSA_SANITIZE)
  target_link_options(medusa::folded_code INTERFACE -fuse-ld=gold -Wl,--icf=safe)
endif()
