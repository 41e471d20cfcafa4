# The toolchain file with which scripts/wheel builds for manylinux_2_28. MEDUSA_MANYLINUX_TOOLCHAIN names the folder
# that the script has set up. Its compiler sees the headers and libraries of glibc 2.28 in place of the machine's.

set(toolchain "$ENV{MEDUSA_MANYLINUX_TOOLCHAIN}")
set(CMAKE_C_COMPILER "${toolchain}/bin/x86_64-conda-linux-gnu-gcc")
set(CMAKE_CXX_COMPILER "${toolchain}/bin/x86_64-conda-linux-gnu-g++")
list(PREPEND CMAKE_PREFIX_PATH "${toolchain}/third-party")
set(ENV{PKG_CONFIG_LIBDIR} "${toolchain}/third-party/lib/pkgconfig")

# Systems with that glibc have a libstdc++ too old for C++20, so each file gets a private copy. Before glibc 2.34,
# libstdc++ takes locks only if libpthread is loaded, so that is linked even where nothing calls it. This
# libstdc++ also needs libm, which the link of libmedusa.so leaves out.
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT
      "-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL -Wl,--push-state,--no-as-needed,-lpthread,-lm,--pop-state")
endforeach()
