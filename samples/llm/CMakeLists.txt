set(kernel_headers "${CMAKE_CURRENT_SOURCE_DIR}/kernels/arguments.hpp"
                   "${CMAKE_CURRENT_SOURCE_DIR}/kernels/numbers.cuh")
medusa_add_image(medusa_llm_model_image SOURCE kernels/model.cu SYMBOL llm_model_image
                 DEPENDS ${kernel_headers})
medusa_add_image(medusa_llm_all_reduce_image SOURCE kernels/all_reduce.cu SYMBOL llm_all_reduce_image
                 DEPENDS ${kernel_headers})
