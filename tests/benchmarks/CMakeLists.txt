medusa_add_test(benchmarks_test ON_DRIVER SOURCES benchmarks_test.cpp DEPENDS medusa-bench)
