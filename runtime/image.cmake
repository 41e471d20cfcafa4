# A target of its own, so that its fuzzer builds without the rest of the runtime.
add_library(medusa_image STATIC image.cpp image_cubin.cpp image_fatbin.cpp image_ptx.cpp)
target_link_libraries(medusa_image PUBLIC medusa_support PRIVATE medusa::zstd medusa::lz4)
