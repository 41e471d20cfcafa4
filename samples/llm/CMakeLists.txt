set(kernel_headers "${CMAKE_CURRENT_SOURCE_DIR}/kernels/arguments.hpp"
                   "${CMAKE_CURRENT_SOURCE_DIR}/kernels/numbers.cuh")
medusa_add_image(medusa_llm_model_image SOURCE kernels/model.cu SYMBOL llm_model_image
                 DEPENDS ${kernel_headers})
medusa_add_image(medusa_llm_all_reduce_image SOURCE kernels/all_reduce.cu SYMBOL llm_all_reduce_image
                 DEPENDS ${kernel_headers})

medusa_header_library(pcre2 pcre2.h)
medusa_header_library(utf8proc utf8proc.h)
find_library(MEDUSA_LIBRARY_pcre2 pcre2-8 REQUIRED)
find_library(MEDUSA_LIBRARY_utf8proc utf8proc REQUIRED)

add_library(medusa_llm_model STATIC
  log.cpp
  model/checkpoint.cpp
  model/config.cpp
  model/json.cpp
  model/mapped_file.cpp
  model/model.cpp
  model/safetensors.cpp
  model/text.cpp
  model/tiny_model.cpp
  model/tokenizer.cpp
  model/tokenizer_file.cpp)
target_link_libraries(medusa_llm_model PUBLIC medusa::fmt medusa::json
  PRIVATE medusa::pcre2 medusa::utf8proc "${MEDUSA_LIBRARY_pcre2}" "${MEDUSA_LIBRARY_utf8proc}")

add_library(medusa_llm_engine STATIC
  driver.cpp
  engine/fixed_steps.cpp
  engine/forward_pass.cpp
  engine/scheduler.cpp
  engine/step.cpp
  engine/weights.cpp
  engine/worker.cpp
  parallel/channel.cpp
  parallel/custom_all_reduce.cpp
  parallel/nccl_all_reduce.cpp
  parallel/rank_group.cpp)
target_link_libraries(medusa_llm_engine PUBLIC medusa_llm_model medusa::cuda_driver Threads::Threads
  PRIVATE medusa::api medusa::nccl_headers medusa_llm_model_image medusa_llm_all_reduce_image)

find_package(PkgConfig REQUIRED)
pkg_check_modules(httplib REQUIRED IMPORTED_TARGET GLOBAL cpp-httplib)

add_executable(medusa-sample-llm batch.cpp main.cpp options.cpp server.cpp)
target_link_libraries(medusa-sample-llm PRIVATE medusa_llm_engine medusa::cli11 PkgConfig::httplib)
# These take long to optimize, and nothing waits for them at run time.
set_source_files_properties(batch.cpp options.cpp server.cpp PROPERTIES COMPILE_OPTIONS -O0)
