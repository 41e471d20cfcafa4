add_subdirectory(ptx)
add_subdirectory(driver)
add_subdirectory(nccl)
add_subdirectory(cublas)
