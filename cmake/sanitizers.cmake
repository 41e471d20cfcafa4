# Builds with the sanitizers that MEDUSA_SANITIZE names. CI makes two such builds besides the plain one, so this
# file also keeps them short.

set(MEDUSA_PLAIN_FLAGS "${CMAKE_CXX_FLAGS_RELEASE}")
get_directory_property(MEDUSA_PLAIN_OPTIONS COMPILE_OPTIONS)
if(MEDUSA_SANITIZE)
  # With sanitizers, -Og compiles faster than -O0 or -O1. -g1 gives their reports line numbers.
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1")
  add_compile_options(-fsanitize=${MEDUSA_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${MEDUSA_SANITIZE})
endif()

# Adds folders that are no part of libmedusa.so. With MEDUSA_SANITIZE_TOOLS off they get the plain build's flags, so
# that ccache compiles them once for all builds.
function(medusa_add_tools)
  get_directory_property(options COMPILE_OPTIONS)
  if(NOT MEDUSA_SANITIZE_TOOLS)
    set(CMAKE_CXX_FLAGS_RELEASE "${MEDUSA_PLAIN_FLAGS}")
    set_directory_properties(PROPERTIES COMPILE_OPTIONS "${MEDUSA_PLAIN_OPTIONS}")
  endif()
  foreach(folder IN LISTS ARGN)
    add_subdirectory(${folder})
  endforeach()
  set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

# Sets `result` to the targets that `folder` and the folders below it define.
function(medusa_targets_under folder result)
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    medusa_targets_under("${child}" more)
    list(APPEND targets ${more})
  endforeach()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

# Parsing the standard library and GoogleTest is a third of the time that a sanitized file takes to compile. So the
# library and the test programs each share one precompiled header. The plain build has none, because ccache and
# clang-tidy cannot use GCC's. That build therefore still finds a missing #include.
function(medusa_precompile_headers)
  set(headers algorithm array atomic chrono condition_variable deque filesystem functional map memory mutex optional
              set span string thread unordered_map variant vector)
  set(no_code "${PROJECT_BINARY_DIR}/generated/no_code.cpp")
  file(CONFIGURE OUTPUT "${no_code}" CONTENT "int main() {}\n")
  # A precompiled header is valid only for the flags that it was made with, so these two have their users' flags.
  add_library(medusa_library_headers STATIC EXCLUDE_FROM_ALL "${no_code}")
  add_executable(medusa_test_headers EXCLUDE_FROM_ALL "${no_code}")
  target_compile_options(medusa_test_headers PRIVATE -O0)
  set_target_properties(medusa_test_headers PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/generated")
  foreach(header IN LISTS headers ITEMS fmt/core.h)
    target_precompile_headers(medusa_library_headers PRIVATE "<${header}>")
  endforeach()
  foreach(header IN LISTS headers ITEMS gmock/gmock.h)
    target_precompile_headers(medusa_test_headers PRIVATE "<${header}>")
  endforeach()
  target_compile_definitions(medusa_test_headers PRIVATE GTEST_HAS_PTHREAD=1)

  foreach(folder support serialization runtime evidence capture restore interpose)
    medusa_targets_under("${PROJECT_SOURCE_DIR}/${folder}" targets)
    foreach(target IN LISTS targets)
      get_target_property(sources ${target} SOURCES)
      if(sources MATCHES "\\.cpp")
        target_precompile_headers(${target} REUSE_FROM medusa_library_headers)
      endif()
    endforeach()
  endforeach()
  medusa_targets_under("${PROJECT_SOURCE_DIR}" targets)
  foreach(target IN LISTS targets)
    get_target_property(libraries ${target} LINK_LIBRARIES)
    if("GTest::gtest_main" IN_LIST libraries)
      target_precompile_headers(${target} REUSE_FROM medusa_test_headers)
    endif()
  endforeach()
endfunction()

if(MEDUSA_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  cmake_language(DEFER CALL medusa_precompile_headers)  # runs once every target is defined
endif()
