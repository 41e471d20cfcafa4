# A user's project, which knows Medusa only as an installed package.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES C)

find_package(medusa ${WANTED_VERSION} REQUIRED)
add_executable(outside main.c)
target_link_libraries(outside PRIVATE medusa::medusa "-L${DRIVER_FOLDER}" -l:libcuda.so.1)
