# scripts/test-packaging runs these tests, and builds this program against an installation. It is here so that
# the linters know its flags.
add_library(outside_program OBJECT EXCLUDE_FROM_ALL outside/main.c)
target_link_libraries(outside_program PRIVATE medusa::api)
