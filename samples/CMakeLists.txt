add_subdirectory(llm)
add_subdirectory(all_reduce)

# `medusa eval` runs them from its own folder.
install(TARGETS medusa-sample-llm medusa-sample-all-reduce RUNTIME DESTINATION bin OPTIONAL)
