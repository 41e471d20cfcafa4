add_library(medusa_support STATIC digest.cpp error.cpp exit.cpp file.cpp heap.cpp range_set.cpp settings.cpp signals.cpp
                                  streams.cpp text.cpp thread.cpp)
target_link_libraries(medusa_support PUBLIC medusa::fmt Threads::Threads PRIVATE medusa::xxhash)
target_compile_definitions(medusa_support PUBLIC MEDUSA_VERSION="${PROJECT_VERSION}")
