# Parsing the standard library and GoogleTest is a third of the time that a file takes to compile. The sanitizers'
# builds and the small wheel's therefore precompile those headers. The plain build does not, because ccache and
# clang-tidy cannot use GCC's. That build therefore still finds a missing #include.
#
# The small wheel's build also compiles a dozen files at a time, so that they share their templates' instances.
# Two files of one library therefore cannot both define a name, even in an unnamed namespace.

option(MEDUSA_PRECOMPILE_HEADERS "Shorten a first build with GCC, at the cost of ccache's help in later ones" OFF)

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

# The command's libraries, the command and the self-test each have flags of their own, and so their own copy.
function(medusa_precompile_tools headers)
  foreach(target medusa_cli_support medusa_cli medusa_self_test)
    target_precompile_headers(${target} PRIVATE ${headers})
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    foreach(source IN LISTS sources)
      get_source_file_property(own_options "${folder}/${source}" TARGET_DIRECTORY ${target} COMPILE_OPTIONS)
      if(own_options)
        set_source_files_properties("${folder}/${source}" TARGET_DIRECTORY ${target} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
      endif()
    endforeach()
  endforeach()
  foreach(target medusa_comparison medusa_plan)
    target_precompile_headers(${target} REUSE_FROM medusa_cli_support)
  endforeach()
endfunction()

function(medusa_join_sources)
  foreach(folder support serialization runtime evidence capture restore interpose cli)
    medusa_targets_under("${PROJECT_SOURCE_DIR}/${folder}" targets)
    set_target_properties(${targets} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
  endforeach()
endfunction()

function(medusa_precompile_headers)
  set(headers algorithm array atomic chrono condition_variable deque filesystem functional map memory mutex optional
              set span string thread unordered_map variant vector)
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  set(no_code "${PROJECT_BINARY_DIR}/generated/no_code.cpp")
  file(CONFIGURE OUTPUT "${no_code}" CONTENT "int main() {}\n")
  # A precompiled header is valid only for the flags that it was made with, so these two have their users' flags.
  add_library(medusa_library_headers STATIC EXCLUDE_FROM_ALL "${no_code}")
  add_executable(medusa_test_headers EXCLUDE_FROM_ALL "${no_code}")
  target_compile_options(medusa_test_headers PRIVATE -O0)
  set_target_properties(medusa_test_headers PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/generated")
  target_precompile_headers(medusa_library_headers PRIVATE ${headers} <fmt/core.h>)
  target_precompile_headers(medusa_test_headers PRIVATE ${headers} <gmock/gmock.h>)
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
  # A sanitizer's build takes these from the plain build's ccache.
  if(NOT MEDUSA_SANITIZE)
    medusa_precompile_tools("${headers};<fmt/core.h>")
    medusa_join_sources()
  endif()
endfunction()

if(MEDUSA_PRECOMPILE_HEADERS AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC takes a source file that is joined to others for a header, and then warns of its private types.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endif()
if((MEDUSA_SANITIZE OR MEDUSA_PRECOMPILE_HEADERS) AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  cmake_language(DEFER CALL medusa_precompile_headers)  # runs once every target is defined
endif()
