include(image.cmake)

medusa_add_test(address_plan_test SOURCES address_plan_test.cpp LIBRARIES medusa_runtime)
medusa_add_test(ranked_set_test SOURCES ranked_set_test.cpp)
medusa_add_test(transfer_test SOURCES transfer_test.cpp LIBRARIES medusa_runtime)
