foreach(header medusa.h medusa.hpp)
  configure_file(medusa/${header} "${PROJECT_BINARY_DIR}/include/medusa/${header}" COPYONLY)
endforeach()

add_library(medusa_api INTERFACE)
target_include_directories(medusa_api INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(medusa_api INTERFACE medusa::cuda_headers ${CMAKE_DL_LIBS})
add_library(medusa::api ALIAS medusa_api)
