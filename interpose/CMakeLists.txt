add_library(
  medusa SHARED
  api.cpp
  dlsym.cpp
  hook_table.cpp
  hooks/allocation_hooks.cpp
  hooks/context_hooks.cpp
  hooks/driver_memory_hooks.cpp
  hooks/event_hooks.cpp
  hooks/graph_hooks.cpp
  hooks/module_hooks.cpp
  hooks/multicast_hooks.cpp
  hooks/nccl_hooks.cpp
  hooks/peer_hooks.cpp
  hooks/pointer_hooks.cpp
  hooks/transfer_hooks.cpp
  hooks/virtual_memory_hooks.cpp
  on_load.cpp
  session/active_session.cpp
  session/mode.cpp
  session/off_session.cpp
  session/package_calls.cpp
  session/phases.cpp
  session/recording_session.cpp
  session/recording_session_hooks.cpp
  session/restoring_session.cpp
  session/session.cpp
  session/value_digest.cpp)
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
