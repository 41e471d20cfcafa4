include(image.cmake)

medusa_add_test(address_plan_test SOURCES address_plan_test.cpp LIBRARIES medusa_runtime)
