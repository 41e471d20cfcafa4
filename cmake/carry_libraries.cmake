# Copies the shared libraries that `programs` load into `folder`, each as a plain file with the name that the
# loader asks for, and lists them in `carried`.

file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${programs} RESOLVED_DEPENDENCIES_VAR carried
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+|z|ssl|crypto|cuda)\\.so")
file(MAKE_DIRECTORY "${folder}")
foreach(library IN LISTS carried)
  get_filename_component(name "${library}" NAME)
  message(STATUS "Carrying: ${library}")
  file(COPY_FILE "${library}" "${folder}/${name}")
endforeach()
