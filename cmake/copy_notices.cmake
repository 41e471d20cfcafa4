# Copies the licence notices of other projects' `files` into `folder`: the copyright file of each one's Debian
# package, and the common licences that it refers to. A file that is not from Debian may have its notice beside
# it, under its own name with ".LICENSE" added.

function(medusa_copy_notices folder files)
  set(patterns "")
  foreach(path IN LISTS files)
    # A package may list /lib for what is in /usr/lib.
    file(REAL_PATH "${path}" path)
    string(REGEX REPLACE "^/usr/" "/" path "${path}")
    list(APPEND patterns "*${path}")
  endforeach()
  execute_process(COMMAND dpkg-query --search ${patterns} OUTPUT_VARIABLE owners ERROR_QUIET)
  string(REPLACE "\n" ";" owners "${owners}")

  foreach(path pattern IN ZIP_LISTS files patterns)
    string(SUBSTRING "${pattern}" 1 -1 listed)
    get_filename_component(package "${path}" NAME_WE)
    set(notice "${path}.LICENSE")
    foreach(line IN LISTS owners)
      if(line MATCHES "^([^:, ]+).*: (/usr)?(/.*)$" AND CMAKE_MATCH_3 STREQUAL listed)
        set(package "${CMAKE_MATCH_1}")
        set(notice "/usr/share/doc/${package}/copyright")
      endif()
    endforeach()
    if(NOT EXISTS "${notice}")
      message(WARNING "No Debian package has a licence notice for ${path}. "
                      "Add its notice to share/medusa/notices before you pass this build on.")
      continue()
    endif()

    file(MAKE_DIRECTORY "${folder}")
    file(COPY_FILE "${notice}" "${folder}/${package}.txt")
    file(READ "${notice}" text)
    string(REGEX MATCHALL "/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]" licences "${text}")
    foreach(licence IN LISTS licences)
      get_filename_component(name "${licence}" NAME)
      if(EXISTS "${licence}")
        file(MAKE_DIRECTORY "${folder}/common-licenses")
        file(COPY_FILE "${licence}" "${folder}/common-licenses/${name}")
      endif()
    endforeach()
  endforeach()
endfunction()
