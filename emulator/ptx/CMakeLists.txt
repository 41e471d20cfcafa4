add_library(
  medusa_ptx STATIC
  allocate.cpp
  block.cpp
  decode_comparison.cpp
  decode_conversion.cpp
  decode_float.cpp
  decode_integer.cpp
  decode_matrix.cpp
  decode_memory.cpp
  decode_warp.cpp
  decoder.cpp
  grid.cpp
  lexer.cpp
  memory_operations.cpp
  module.cpp
  multimem.cpp
  numbers.cpp
  operands.cpp
  parser.cpp
  schedule.cpp
  system_calls.cpp
  vector_operations.cpp)
target_link_libraries(medusa_ptx PRIVATE medusa::fmt Threads::Threads)

# A register is read as whatever type an instruction names, and no result may depend on whether the
# processor can fuse a multiplication with an addition. The rest lets loops over lanes vectorise.
target_compile_options(medusa_ptx PRIVATE -fno-strict-aliasing -ffp-contract=off -fno-math-errno
                                          -fno-trapping-math -fopenmp-simd)
if(MEDUSA_SANITIZE MATCHES "thread")
  set_source_files_properties(memory_operations.cpp multimem.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=thread)
endif()
