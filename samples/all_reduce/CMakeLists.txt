add_executable(medusa-sample-all-reduce main.cpp)
target_link_libraries(medusa-sample-all-reduce PRIVATE medusa_llm_engine medusa::api)
target_compile_options(medusa-sample-all-reduce PRIVATE -O1)
