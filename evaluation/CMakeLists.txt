if(NOT MEDUSA_BUILD_EVALUATION)
  return()
endif()

# medusa_embed(<symbol> <file>) puts a file's contents into the program, under a name that embedded.hpp declares.
set(embedded "")
macro(medusa_embed symbol path)
  set(arg_SYMBOL ${symbol})
  get_filename_component(image "${path}" ABSOLUTE)
  set(wrapper "${PROJECT_BINARY_DIR}/generated/${symbol}.c")
  configure_file("${PROJECT_SOURCE_DIR}/cmake/embedded_file.c.in" "${wrapper}" @ONLY)
  set_source_files_properties("${wrapper}" PROPERTIES OBJECT_DEPENDS "${image}")
  list(APPEND embedded "${wrapper}")
endmacro()
medusa_embed(eval_qwen_4b data/qwen-4b.json)
medusa_embed(eval_llama_7b data/llama-7b.json)
medusa_embed(eval_published data/published.csv)
medusa_embed(eval_page_html report/page.html)
medusa_embed(eval_page_script report/page.js)
medusa_embed(eval_chart_library "${MEDUSA_CHART_LIBRARY}")

set(hot autoscaler.cpp input/numbers.cpp input/splitter.cpp input/table.cpp input/text.cpp input/trace.cpp results.cpp
        simulation/simulator.cpp)
add_library(
  medusa_evaluation STATIC
  ${embedded}
  ${hot}
  input/figure_readers.cpp
  input/readers.cpp
  input/ttft_readers.cpp
  json.cpp
  live/allreduce.cpp
  live/child_process.cpp
  live/client.cpp
  live/decode.cpp
  live/engine.cpp
  live/stock_engines.cpp
  live/harness.cpp
  live/startup.cpp
  live/ttft.cpp
  output.cpp
  report/page.cpp
  report/report.cpp
  simulation/profile.cpp)
target_link_libraries(medusa_evaluation PUBLIC medusa_support
                      PRIVATE medusa_serialization medusa::cuda_headers medusa::json ${CMAKE_DL_LIBS})
# Optimising slows the build, so it is kept for the files whose work grows with the number of requests.
target_compile_options(medusa_evaluation PRIVATE -O0)
set_source_files_properties(${hot} PROPERTIES COMPILE_OPTIONS -O1)
