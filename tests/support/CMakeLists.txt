add_library(medusa_test_support STATIC files.cpp process.cpp)
target_link_libraries(medusa_test_support PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(medusa_test_support PRIVATE -O0)

medusa_add_test(support_test SOURCES support_test.cpp LIBRARIES medusa_support)
