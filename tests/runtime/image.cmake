set(variables SOURCE "${CMAKE_CURRENT_LIST_DIR}/variables.cu")
medusa_add_image(variables_ptx ${variables} SYMBOL variables_ptx KIND ptx OPTIONS -lineinfo)
medusa_add_image(variables_cubin ${variables} SYMBOL variables_cubin KIND cubin)
medusa_add_image(variables_relocatable ${variables} SYMBOL variables_relocatable KIND cubin OPTIONS -rdc=true)
medusa_add_image(variables_blackwell ${variables} SYMBOL variables_blackwell KIND cubin ARCHITECTURE 100)
medusa_add_image(variables_plain ${variables} SYMBOL variables_plain OPTIONS --no-compress)
medusa_add_image(variables_zstd ${variables} SYMBOL variables_zstd OPTIONS -Xfatbin -compress-all)
medusa_add_image(variables_lz4 ${variables} SYMBOL variables_lz4 OPTIONS -Xfatbin -compress-all
                 --compress-mode=speed)

medusa_add_test(
  image_test
  SOURCES image_test.cpp
  LIBRARIES medusa_image variables_ptx variables_cubin variables_relocatable variables_blackwell variables_plain
            variables_zstd variables_lz4)
target_compile_definitions(image_test PRIVATE MEDUSA_CUDA_ROOT="${MEDUSA_CUDA_ROOT}")
