function(medusa_add_probe kind name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  list(TRANSFORM arg_SOURCES PREPEND programs/)
  if(kind STREQUAL "PROGRAM")
    add_executable(${name} ${arg_SOURCES})
  else()
    add_library(${name} MODULE ${arg_SOURCES})
  endif()
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}"
                                           LIBRARY_OUTPUT_DIRECTORY "${MEDUSA_TEST_DIRECTORY}")
  target_link_libraries(${name} PRIVATE medusa::cuda_headers Threads::Threads ${CMAKE_DL_LIBS} ${arg_LIBRARIES})
endfunction()

medusa_add_probe(PROGRAM allocation_routes SOURCES allocation_routes.cpp LIBRARIES medusa::cuda_driver)
medusa_add_test(hook_routes_test ON_DRIVER SOURCES routes_test.cpp LIBRARIES medusa_support
                DEPENDS medusa allocation_routes)

# The other tests are of the library as it ships: a sanitizer adds its own imports, constructors and malloc.
if(MEDUSA_SANITIZE)
  return()
endif()

add_library(medusa_hook_test_support STATIC hook_table.cpp shared_library.cpp)
target_link_libraries(medusa_hook_test_support PUBLIC medusa_support medusa_test_support)
target_compile_options(medusa_hook_test_support PRIVATE -O0)

medusa_add_probe(PROGRAM ask_driver SOURCES ask_driver.cpp)
medusa_add_probe(LIBRARY lookup_spy SOURCES lookup_spy.cpp)
medusa_add_runtime_program(runtime_program programs/runtime_program.cu)
medusa_add_test(hook_lookup_test ON_DRIVER SOURCES lookup_test.cpp LIBRARIES medusa_hook_test_support
                DEPENDS medusa ask_driver lookup_spy runtime_program)

set(MEDUSA_NVIDIA_DRIVER_DIRECTORY "" CACHE PATH "A folder with NVIDIA's libcuda.so.1; without it, the system's")
set(nvidia_libraries ${MEDUSA_NVIDIA_DRIVER_DIRECTORY} "${MEDUSA_CUDA_ROOT}/lib64")
list(JOIN nvidia_libraries ":" nvidia_libraries)
add_custom_target(nvidia_driver_test DEPENDS hook_lookup_test)
add_test(NAME nvidia_driver_test COMMAND hook_lookup_test)
set_tests_properties(nvidia_driver_test PROPERTIES TIMEOUT 900 ENVIRONMENT "LD_LIBRARY_PATH=${nvidia_libraries}"
                                                   SKIP_REGULAR_EXPRESSION "this machine has no libcuda")

find_library(MEDUSA_SHARED_PROTOBUF libprotobuf.so REQUIRED)
find_library(MEDUSA_SHARED_ZSTD libzstd.so REQUIRED)
set(staged_libraries medusa::api medusa::cuda_driver contract_fatbin)
medusa_add_probe(PROGRAM staged_program SOURCES staged_program.cpp LIBRARIES ${staged_libraries})
medusa_add_probe(PROGRAM staged_program_with_libraries SOURCES staged_program.cpp own_libraries.cpp
                 LIBRARIES ${staged_libraries} "${MEDUSA_SHARED_PROTOBUF}" "${MEDUSA_SHARED_ZSTD}")
# The GPU bundle takes libexec/tests, and has no room for protobuf.
set_target_properties(staged_program_with_libraries PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                               "${PROJECT_BINARY_DIR}/libexec")
medusa_add_probe(PROGRAM loader_user SOURCES loader_user.cpp)
medusa_add_probe(LIBRARY plugin SOURCES plugin.cpp)
medusa_add_probe(LIBRARY getppid_wrapper SOURCES getppid_wrapper.cpp)
medusa_add_test(
  preload_test ON_DRIVER
  SOURCES bystander_test.cpp library_test.cpp
  LIBRARIES medusa_hook_test_support
  DEPENDS medusa medusa_cli staged_program staged_program_with_libraries loader_user plugin getppid_wrapper)
target_compile_definitions(preload_test PRIVATE MEDUSA_COMPILER="${CMAKE_CXX_COMPILER}")
# It needs this machine's compiler and jemalloc, so it does not go to a GPU with the others.
set_tests_properties(preload_test PROPERTIES LABELS emulator)
