add_library(
  medusa SHARED
  allocation_hooks.cpp
  api.cpp
  context_hooks.cpp
  dlsym.cpp
  driver_memory_hooks.cpp
  graph_hooks.cpp
  hook_table.cpp
  mode.cpp
  module_hooks.cpp
  nccl_hooks.cpp
  peer_hooks.cpp
  pointer_hooks.cpp
  session.cpp
  virtual_memory_hooks.cpp
  write_hooks.cpp)
target_compile_definitions(medusa PRIVATE MEDUSA_BUILDING_LIBRARY)
target_link_libraries(medusa PRIVATE medusa_capture medusa_restore medusa::api)
target_link_options(medusa PRIVATE -Wl,-z,defs -Wl,-z,nodelete -Wl,--exclude-libs,ALL
                    "-Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
# zstd calls tracing functions if anything in the process defines them, for whatever version of zstd.
target_link_options(medusa PRIVATE -Wl,-z,nodynamic-undefined-weak)
set_target_properties(medusa PROPERTIES LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
# Engines bring their own libstdc++, which may be older. Sanitizers need to see the shared one.
if(NOT MEDUSA_SANITIZE)
  # They are named here because the compiler would add libm, which every process would then load for nothing.
  target_link_options(medusa PRIVATE -nodefaultlibs)
  set(CMAKE_CXX_STANDARD_LIBRARIES "-Wl,--start-group,-l:libstdc++.a,-lgcc_eh,-lgcc,-lc,--end-group")
endif()
