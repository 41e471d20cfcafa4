# They measure the library as it ships, and preload it into programs that have no sanitizer.
if(MEDUSA_SANITIZE)
  return()
endif()

medusa_add_test(benchmarks_test ON_DRIVER SOURCES benchmarks_test.cpp DEPENDS medusa-bench)
