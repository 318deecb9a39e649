cmake_minimum_required(VERSION 3.24)
project(qcompile LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
option(QCOMPILE_WERROR "Treat compiler warnings as errors" OFF)
option(QCOMPILE_TEST_PROGRAM "Build a program for an emulator instead of the module" OFF)
option(QCOMPILE_COMPILE_ONLY "Compile that program, and link nothing" OFF)
option(QCOMPILE_EMULATE_AMX "Give that program only AMX and AVX-512, in plain C++" OFF)
option(QCOMPILE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

# MinGW's GCC spills AVX vectors to a stack that it aligns to 16 bytes, and the kernels crash.
if(MSVC OR (WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows, qcompile needs clang++; set CXX=clang++ and CMAKE_GENERATOR=Ninja")
endif()

find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_link_libraries(settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
# Only explicit fma() is fused, so that every copy of a loop rounds alike.
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra
  $<$<BOOL:${QCOMPILE_WERROR}>:-Werror>
  # GCC 12 reports the deliberately undefined vectors inside its own intrinsics.
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>
  # Left on, these turn short vector loops into library calls and move addresses through vectors.
  $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns -fno-tree-slp-vectorize>)

add_library(sanitizers INTERFACE)
if(QCOMPILE_SANITIZE)
  # Checks as calls keep this unrolled code small enough to compile in CI.
  target_compile_options(sanitizers INTERFACE -fsanitize=address,undefined -fno-sanitize-recover=all
    -Og --param=asan-instrumentation-with-call-threshold=0)
  target_link_options(sanitizers INTERFACE -fsanitize=address,undefined)
  target_compile_definitions(settings INTERFACE QCOMPILE_SANITIZE)
endif()

if(QCOMPILE_COMPILE_ONLY)
  add_library(_native OBJECT tests/devices/step.cpp)
elseif(QCOMPILE_TEST_PROGRAM)
  add_executable(_native tests/devices/step.cpp)
  set_target_properties(_native PROPERTIES OUTPUT_NAME step)
  # There is no torch to load an OpenMP runtime.
  target_link_libraries(_native PRIVATE "$<$<PLATFORM_ID:Linux>:-Wl,--no-as-needed;gomp>")
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS csrc/runtime/module.cpp)
  install(TARGETS _native LIBRARY DESTINATION qcompile/kernels/cpu)
endif()
target_link_libraries(_native PRIVATE settings sanitizers)

string(REGEX MATCH "x86_64|AMD64" is_x86 "${CMAKE_SYSTEM_PROCESSOR}")
include(CheckCXXSourceRuns)
set(CMAKE_REQUIRED_INCLUDES ${PROJECT_SOURCE_DIR}/csrc)

function(add_instruction_set name header)
  add_library(${name} OBJECT csrc/runtime/target.cpp)
  target_compile_definitions(${name} PRIVATE QCOMPILE_TARGET=${name} QCOMPILE_ISA_HEADER="isa/${header}")
  target_compile_options(${name} PRIVATE ${ARGN})
  # No test reaches an instruction set that this CPU lacks, so sanitizing it would only take time.
  if(QCOMPILE_SANITIZE AND is_x86 AND NOT name STREQUAL "portable")
    check_cxx_source_runs("#include <runtime/x86_features.h>
      int main() { return qcompile::x86_features().${name}; }" cpu_lacks_${name})
  endif()
  target_link_libraries(${name} PRIVATE settings $<$<NOT:$<BOOL:${cpu_lacks_${name}}>>:sanitizers>)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

set(avx2 -mavx2 -mfma -mf16c)
if(QCOMPILE_EMULATE_AMX)
  add_instruction_set(amx ../../tests/devices/emulated_amx.h ${avx2} -Og -Wno-psabi)
  target_compile_definitions(_native PRIVATE QCOMPILE_EMULATE_AMX)
  return()
endif()

# Lowest first: the linker keeps the first copy of a standard library template, and every CPU must
# be able to run that one.
add_instruction_set(portable portable.h)
if(is_x86)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_instruction_set(avx2 avx2.h ${avx2})
  add_instruction_set(avx_vnni avx_vnni.h ${avx2} -mavxvnni)
  add_instruction_set(avx512_vnni avx512.h ${avx512})
  add_instruction_set(avx512_bf16 avx512.h ${avx512} -mavx512bf16)
  # Asking for its registers is a call to Linux.
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_instruction_set(amx amx.h ${avx512} -mavx512bf16 -mamx-tile -mamx-int8)
    target_compile_definitions(_native PRIVATE QCOMPILE_WITH_AMX)
  endif()
elseif(APPLE)
  # The baseline is the M1, which has the dot product. zig takes no extension after -march.
  add_instruction_set(neon_dot neon.h)
  add_instruction_set(neon_i8mm neon_i8mm.h "SHELL:-Xclang -target-feature -Xclang +i8mm")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|ARM64")
  add_instruction_set(neon_dot neon.h -march=armv8.2-a+dotprod)
  add_instruction_set(neon_i8mm neon_i8mm.h -march=armv8.2-a+dotprod+i8mm)
endif()
