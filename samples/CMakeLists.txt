add_subdirectory(llm)
add_subdirectory(all_reduce)
