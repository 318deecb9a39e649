# A toolchain that compiles for ZIG_TARGET with the zig at ZIG. It does not link, since zig would
# first spend minutes on building a C++ library for the target.
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_COMPILER ${ZIG} c++ -target ${ZIG_TARGET})
# Left to itself, zig adds debug information, sanitizers, and an option that only a link would use.
set(CMAKE_CXX_FLAGS_INIT "-c -O0 -g0 -fno-sanitize=all -Wno-unused-command-line-argument")

string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${ZIG_TARGET})
if(ZIG_TARGET MATCHES "macos")
  set(CMAKE_SYSTEM_NAME Darwin)
  # CMake insists on one, though only linking would run it.
  set(CMAKE_INSTALL_NAME_TOOL false)
else()
  set(CMAKE_SYSTEM_NAME Windows)
endif()
