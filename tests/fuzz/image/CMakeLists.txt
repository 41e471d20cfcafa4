# The seeds are the images of tests/runtime/image_test.cpp.
set(images "${PROJECT_BINARY_DIR}/generated")
medusa_add_fuzzer(
  image_fuzzer
  SOURCES image_fuzzer.cpp
  LIBRARIES medusa_image
  DEPENDS variables_ptx variables_cubin variables_plain variables_zstd variables_lz4
  SEEDS "${images}/variables_ptx.ptx" "${images}/variables_cubin.cubin" "${images}/variables_plain.fatbin"
        "${images}/variables_zstd.fatbin" "${images}/variables_lz4.fatbin")
