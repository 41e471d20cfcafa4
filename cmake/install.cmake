# An installation has the layout of a build tree, and may be moved: `medusa` finds the rest from its own path.

include(CMakePackageConfigHelpers)
set(package_directory "${PROJECT_BINARY_DIR}/lib/cmake/medusa")
configure_file(cmake/medusa-config.cmake "${package_directory}/medusa-config.cmake" COPYONLY)
write_basic_package_version_file("${package_directory}/medusa-config-version.cmake" COMPATIBILITY SameMajorVersion)

set(root "")
set(emulator_filter "")
if(SKBUILD)
  # pip puts a wheel's data under the environment's prefix, so bin/medusa is on the path with no Python wrapper.
  set(root "${SKBUILD_DATA_DIR}/")
  # A wheel cannot hold symbolic links such as libcuda.so, and a copy in place of one would load as a second emulator.
  set(emulator_filter PATTERN "*.so" EXCLUDE)
endif()

install(TARGETS medusa_cli medusa RUNTIME DESTINATION "${root}bin" LIBRARY DESTINATION "${root}lib")
install(TARGETS medusa_self_test RUNTIME DESTINATION "${root}lib/medusa")
install(TARGETS medusa_open_log LIBRARY DESTINATION "${root}lib/medusa")
install(DIRECTORY python/startup/ DESTINATION "${root}lib/medusa/python" PATTERN __pycache__ EXCLUDE)
install(DIRECTORY "${package_directory}" DESTINATION "${root}lib/cmake")
install(DIRECTORY include/medusa DESTINATION "${root}include")
install(FILES serialization/schema.proto DESTINATION "${root}share/medusa")

# One file from each third-party project that is compiled into Medusa. Its licence notice is found from that file.
set(built_in
    "${MEDUSA_INCLUDE_cli11}/CLI/CLI.hpp" "${MEDUSA_INCLUDE_fmt_headers}/fmt/format.h"
    "${MEDUSA_LIBRARY_lz4}" "${MEDUSA_INCLUDE_protozero}/protozero/pbf_reader.hpp"
    "${MEDUSA_INCLUDE_xxhash}/xxhash.h" "${MEDUSA_LIBRARY_zstd}" "${MEDUSA_INCLUDE_json}/nlohmann/json.hpp")

if(MEDUSA_BUILD_EMULATOR)
  install(DIRECTORY "${MEDUSA_EMULATOR_DIRECTORY}" DESTINATION "${root}lib/medusa" ${emulator_filter})
endif()

if(MEDUSA_BUILD_EVALUATION)
  list(APPEND built_in "${MEDUSA_CHART_LIBRARY}")
  install(TARGETS medusa-evaluation RUNTIME DESTINATION "${root}bin")
endif()

if(MEDUSA_BUILD_SAMPLES)
  list(APPEND built_in "${MEDUSA_INCLUDE_httplib}/httplib.h" "${MEDUSA_LIBRARY_pcre2}" "${MEDUSA_LIBRARY_utf8proc}")
  # The evaluation looks for the samples in the folder that it is in.
  set(samples medusa-sample-llm medusa-sample-all-reduce)
  install(TARGETS ${samples} medusa-sample-plain RUNTIME DESTINATION "${root}bin" OPTIONAL)
endif()

if(MEDUSA_BUILD_SAMPLES AND SKBUILD)
  # A wheel goes to machines without the samples' libraries, so it carries all but those that come with
  # Python or the driver. Unlike a RUNPATH, an RPATH also finds what the carried libraries need.
  set_target_properties(${samples} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/medusa/carried")
  set_property(TARGET ${samples} APPEND PROPERTY LINK_OPTIONS -Wl,--disable-new-dtags)
  install(CODE "set(programs \"$<TARGET_FILE:medusa-sample-llm>;$<TARGET_FILE:medusa-sample-all-reduce>\")
                set(folder \"${root}lib/medusa/carried\")")
  install(SCRIPT cmake/carry_libraries.cmake)
endif()

set(notices "\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/share/medusa/notices")
if(SKBUILD)
  set(notices "${root}share/medusa/notices")
endif()
install(SCRIPT cmake/copy_notices.cmake)
install(CODE "set(others \"${built_in}\" \${carried})
              medusa_copy_notices(\"${notices}\" \"\${others}\")")
