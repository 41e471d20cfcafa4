add_subdirectory(llm)
add_subdirectory(all_reduce)
add_subdirectory(plain)
