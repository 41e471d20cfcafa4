# Looks for the system packages that the build needs, and names all missing ones in one message. `pip install`
# gets here without having run scripts/setup. The paths are cached in the variables that the other files use.

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "Medusa runs on Linux on x86-64, and this is ${CMAKE_SYSTEM_NAME} on ${CMAKE_SYSTEM_PROCESSOR}.")
endif()

set(missing_files "")
set(missing_packages "")

# medusa_need(<Debian package> path|library|file|program <variable> <name> [<more arguments to find_*>...])
macro(medusa_need package kind variable name)
  cmake_language(CALL find_${kind} ${variable} NAMES ${name} ${ARGN})
  if(NOT ${variable})
    list(APPEND missing_files ${name})
    list(APPEND missing_packages ${package})
  endif()
endmacro()

medusa_need(libcli11-dev path MEDUSA_INCLUDE_cli11 CLI/CLI.hpp)
medusa_need(libfmt-dev path MEDUSA_INCLUDE_fmt_headers fmt/format.h)
medusa_need(liblz4-dev library MEDUSA_LIBRARY_lz4 liblz4.a)
medusa_need(libprotozero-dev path MEDUSA_INCLUDE_protozero protozero/pbf_reader.hpp)
medusa_need(libxxhash-dev path MEDUSA_INCLUDE_xxhash xxhash.h)
medusa_need(libzstd-dev library MEDUSA_LIBRARY_zstd libzstd.a)
medusa_need(nlohmann-json3-dev path MEDUSA_INCLUDE_json nlohmann/json.hpp)
if(MEDUSA_BUILD_EVALUATION)
  medusa_need(libjs-chart.js file MEDUSA_CHART_LIBRARY chart.min.js Chart.min.js PATHS /usr/share /usr/local/share
              PATH_SUFFIXES javascript/chart.js)
endif()
if(MEDUSA_BUILD_SAMPLES)
  medusa_need(libcpp-httplib-dev path MEDUSA_INCLUDE_httplib httplib.h)
  medusa_need(libpcre2-dev path MEDUSA_INCLUDE_pcre2 pcre2.h)
  medusa_need(libutf8proc-dev path MEDUSA_INCLUDE_utf8proc utf8proc.h)
  medusa_need(pkg-config program MEDUSA_PKG_CONFIG pkg-config pkgconf)
endif()

if(missing_files)
  list(JOIN missing_files ", " missing_files)
  list(JOIN missing_packages " " missing_packages)
  message(FATAL_ERROR "Building Medusa needs ${missing_files}. On Debian or Ubuntu:\n"
                      "  apt-get install ${missing_packages}\n")
endif()

# CMake's own CUDA support is not used: it needs files that NVIDIA's Python wheels leave out.
find_program(MEDUSA_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT MEDUSA_NVCC)
  message(FATAL_ERROR "Building Medusa needs nvcc, from CUDA 13.0 or later. Set CUDA_HOME to the toolkit's folder. "
                      "scripts/setup fetches a toolkit, and so does pip with build isolation.")
endif()
