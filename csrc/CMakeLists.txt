# Configured by setup.py. DDPM_CUDA_ARCHITECTURES, in CMake's notation, enables the CUDA module.
cmake_minimum_required(VERSION 3.24)
project(ddpm_fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_native NO_EXTRAS python/module.cpp cpu/backend.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)

# The module must share torch's OpenMP runtime. That holds on Linux, where both ask for libgomp.so.1.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP REQUIRED)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
else()
  target_compile_options(_native PRIVATE -fopenmp-simd -Wno-unknown-pragmas)
endif()

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT cpu/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE DDPM_TARGET=${name})
  target_compile_options(kernels_${name} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-trapping-math -fno-strict-aliasing ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
  target_compile_definitions(_native PRIVATE DDPM_X86)
endif()

if(DDPM_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${DDPM_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # independent of torch's CUDA runtime version
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  pybind11_add_module(_cuda NO_EXTRAS cuda/bindings.cpp cuda/kernels.cu)
  set(parts 0 1 2 3 4)
  list(LENGTH parts part_count)
  # Approximate division (2 ULP) takes a fifth of the instructions.
  set(options "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;--prec-div=false;-Xfatbin=-compress-all;-DDDPM_PARTS=${part_count}>")
  target_compile_options(_cuda PRIVATE "${options}")
  foreach(part ${parts})
    add_library(cuda_part_${part} OBJECT cuda/part.cu)
    target_compile_options(cuda_part_${part} PRIVATE "${options}" -DDDPM_PART=${part})
    target_link_libraries(_cuda PRIVATE cuda_part_${part})
  endforeach()
  target_compile_definitions(_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:DDPM_ARCHITECTURES=\"${DDPM_CUDA_LABEL}\";DDPM_TOOLKIT=\"${CMAKE_CUDA_COMPILER_VERSION}\">")
endif()
