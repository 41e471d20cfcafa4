# Builds with the sanitizers that MEDUSA_SANITIZE names.

set(MEDUSA_PLAIN_FLAGS "${CMAKE_CXX_FLAGS_RELEASE}")
get_directory_property(MEDUSA_PLAIN_OPTIONS COMPILE_OPTIONS)
if(MEDUSA_SANITIZE)
  # With sanitizers, -Og compiles faster than -O0 or -O1. -g1 gives their reports line numbers.
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1")
  add_compile_options(-fsanitize=${MEDUSA_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${MEDUSA_SANITIZE})
endif()

# Adds folders that are no part of libmedusa.so. With MEDUSA_SANITIZE_TOOLS off they get the plain build's flags, so
# that ccache compiles them once for all builds.
function(medusa_add_tools)
  get_directory_property(options COMPILE_OPTIONS)
  if(NOT MEDUSA_SANITIZE_TOOLS)
    set(CMAKE_CXX_FLAGS_RELEASE "${MEDUSA_PLAIN_FLAGS}")
    set_directory_properties(PROPERTIES COMPILE_OPTIONS "${MEDUSA_PLAIN_OPTIONS}")
  endif()
  foreach(folder IN LISTS ARGN)
    add_subdirectory(${folder})
  endforeach()
  set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()
