# A target of its own, so that its fuzzer builds without the rest of the runtime.
add_library(medusa_image STATIC code/image.cpp code/image_cubin.cpp code/image_fatbin.cpp code/image_ptx.cpp)
target_link_libraries(medusa_image PUBLIC medusa_support PRIVATE medusa::zstd medusa::lz4)
