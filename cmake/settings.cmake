# Compiler settings and the layout of a build tree, which is also that of an installation.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# Invariants are checked in release builds too, so NDEBUG stays undefined.
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(MEDUSA_EMULATOR_DIRECTORY "${PROJECT_BINARY_DIR}/lib/medusa/emulator")
set(MEDUSA_TEST_DIRECTORY "${PROJECT_BINARY_DIR}/libexec/tests")

find_program(MEDUSA_CCACHE ccache)
if(MEDUSA_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With a base directory, ccache uses relative paths. Another copy of the source, such as pip's, then gets hits.
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${MEDUSA_CCACHE}")
endif()

include_directories("${PROJECT_SOURCE_DIR}")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffunction-sections -fdata-sections)
add_link_options(-Wl,--gc-sections -Wl,--as-needed -Wl,--build-id)
if(MEDUSA_WARNINGS_AS_ERRORS)
  add_compile_options(-Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports overlaps inside std::string's own operator+ (GCC bug 105329).
  add_compile_options(-Wno-restrict)
endif()

include("${CMAKE_CURRENT_LIST_DIR}/sanitizers.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/precompiled_headers.cmake")
