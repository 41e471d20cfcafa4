find_file(MEDUSA_CHART_LIBRARY NAMES chart.min.js Chart.min.js PATHS /usr/share /usr/local/share
          PATH_SUFFIXES javascript/chart.js REQUIRED DOC "Chart.js, which goes into the report's page")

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

set(hot autoscaler.cpp input/table.cpp input/trace.cpp results.cpp simulation/simulator.cpp)
add_library(
  medusa_evaluation STATIC
  ${embedded}
  ${hot}
  input/readers.cpp
  input/ttft_readers.cpp
  json.cpp
  live/allreduce.cpp
  live/client.cpp
  live/decode.cpp
  live/engine.cpp
  live/session.cpp
  live/startup.cpp
  live/ttft.cpp
  output.cpp
  report/page.cpp
  report/report.cpp
  simulation/profile.cpp)
target_link_libraries(medusa_evaluation PUBLIC medusa_support
                      PRIVATE medusa_serialization medusa::cuda_headers medusa::json ${CMAKE_DL_LIBS})
# Only the work that grows with a million requests is worth the time that optimising takes.
target_compile_options(medusa_evaluation PRIVATE -O0)
set_source_files_properties(${hot} PROPERTIES COMPILE_OPTIONS -O1)
