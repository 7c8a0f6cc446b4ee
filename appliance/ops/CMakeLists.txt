cmake_minimum_required(VERSION 3.22)
project(gemkiln_ops LANGUAGES CXX)

option(GEMKILN_WERROR "Treat compiler warnings as errors" OFF)
set(GEMKILN_CHECK_SOURCE "" CACHE FILEPATH "A test program to link against the kernels")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Fused multiply-adds are written out. Left to the compiler, they could differ between the tile
# sizes of one kernel, and a row's result would depend on its neighbours.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow)
if(GEMKILN_WERROR)
  add_compile_options(-Werror)
endif()

add_library(kernels OBJECT
  cpu/attention.cc cpu/draw.cc cpu/experts.cc cpu/heads.cc cpu/linear.cc cpu/logits.cc
  cpu/delta_net.cc cpu/low_rank.cc
  cpu/next_token.cc cpu/sample.cc cpu/screen.cc cpu/shortcuts.cc cpu/soft_embedding.cc simd/dispatch.cc simd/scalar.cc)
target_include_directories(kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})

function(add_instruction_set source)
  target_sources(kernels PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(simd/avx2.cc -mavx2 -mfma)
  add_instruction_set(simd/avx512_bw.cc ${avx512})
  add_instruction_set(simd/avx512.cc ${avx512} -mavx512vnni)
  add_instruction_set(simd/avx512_words.cc ${avx512} -mavx512vnni)
  add_instruction_set(simd/avx512_bf16.cc ${avx512} -mavx512vnni -mavx512bf16)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { asm(\"{vex} vpdpbusd %ymm0, %ymm1, %ymm2\"); }" AVX_VNNI)
  if(AVX_VNNI)
    add_instruction_set(simd/avx_vnni.cc -mavx2 -mfma)
    target_compile_definitions(kernels PRIVATE GEMKILN_AVX_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(simd/neon.cc -march=armv8.2-a+dotprod)
  add_instruction_set(simd/i8mm.cc -march=armv8.2-a+dotprod+i8mm)
endif()

add_library(gemkiln_ops MODULE
  cuda/driver.cc cuda/fatbin.cc cuda/launch.cc ort/attention_ops.cc ort/call.cc ort/cuda_ops.cc
  ort/head_ops.cc ort/hybrid_ops.cc ort/matrix_ops.cc ort/register.cc)
target_link_libraries(gemkiln_ops PRIVATE kernels ${CMAKE_DL_LIBS})
target_sources(gemkiln_ops PRIVATE hash/sha256.cc)
include(cuda/fatbin.cmake)
install(TARGETS gemkiln_ops LIBRARY DESTINATION gemkiln/backends)

if(GEMKILN_CHECK_SOURCE)
  add_executable(kernel_check ${GEMKILN_CHECK_SOURCE})
  target_link_libraries(kernel_check PRIVATE kernels)
endif()
