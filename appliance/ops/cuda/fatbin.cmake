# Compiles the kernels for cuda/fatbin.cc to embed. Without a suitable nvcc, it says why instead.
# CMake's own CUDA language would link NVIDIA's runtime, and could not cross-build without it.

set(nvcc_options ${CMAKE_CURRENT_LIST_DIR}/nvcc.options)
set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)

# Leaves `nvcc` set only if it can be used.
function(choose_nvcc)
  if(DEFINED ENV{GEMKILN_CUDA} AND NOT "$ENV{GEMKILN_CUDA}")
    set(description "not built: GEMKILN_CUDA was off" PARENT_SCOPE)
    return()
  endif()
  if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(description "not built: they need Linux" PARENT_SCOPE)
    return()
  endif()
  find_program(found nvcc NO_CACHE HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin)
  if(NOT found)
    set(description "not built: no nvcc was found" PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND ${found} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  string(REGEX MATCH ", V([0-9.]+)" banner "${banner}")
  set(name "nvcc ${CMAKE_MATCH_1}")
  if(CMAKE_MATCH_1 VERSION_LESS 12.9)
    set(description "not built: ${name} is older than 12.9" PARENT_SCOPE)
    return()
  endif()
  # It may yet lack its headers, or refuse the host's compiler.
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/probe.cu "#include <mma.h>\n")
  execute_process(
    COMMAND ${found} --ptx --std=c++20 --gpu-architecture=compute_80 probe.cu
    WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
    RESULT_VARIABLE failed OUTPUT_VARIABLE complaint ERROR_VARIABLE complaint)
  if(failed)
    message(WARNING "${found} failed:\n${complaint}")
    set(description "not built: ${name} could not compile a trial file" PARENT_SCOPE)
    return()
  endif()
  set(description "built by ${name}" PARENT_SCOPE)
  set(nvcc ${found} PARENT_SCOPE)
endfunction()

choose_nvcc()
message(STATUS "CUDA kernels: ${description}")
set_property(SOURCE cuda/fatbin.cc PROPERTY COMPILE_DEFINITIONS GEMKILN_CUDA_BUILD="${description}")

if(nvcc)
  file(GLOB kernel_sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cuh)
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${nvcc} --options-file ${nvcc_options} --threads 2 -I. cuda/kernels.cu -o ${fatbin}
    DEPENDS ${kernel_sources} ${nvcc_options} cuda/arguments.h cpu/noise.h cpu/delta_arguments.h
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    VERBATIM)
  set_property(SOURCE cuda/fatbin.cc APPEND PROPERTY COMPILE_DEFINITIONS GEMKILN_FATBIN="${fatbin}")
  set_property(SOURCE cuda/fatbin.cc PROPERTY OBJECT_DEPENDS ${fatbin})
endif()
