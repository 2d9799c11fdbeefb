# Sets MOED_WITH_CUDA. The runtime is linked statically and finds the driver when the program
# starts, so one binary runs with or without a GPU.
set(MOED_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF or AUTO")
set(architectures "$ENV{MOED_CUDA_ARCHITECTURES}")
if(NOT architectures)
  set(architectures "80;89;90a;100;120")
endif()
set(MOED_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPU architectures to compile for")

set(MOED_WITH_CUDA OFF)
if(NOT MOED_CUDA)
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/moed-find-cuda.cmake)
moed_find_cuda_toolkit(12.0)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT MOED_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "MOED_CUDA is ${MOED_CUDA}, but no CUDA Toolkit 12.0 or later was found")
  endif()
  message(STATUS "No CUDA Toolkit 12.0 or later: building for the CPU only")
  return()
endif()

set(MOED_WITH_CUDA ON)
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
set(CMAKE_CUDA_ARCHITECTURES OFF)  # CMake 3.25 cannot spell 90a
enable_language(CUDA)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
set(CMAKE_CUDA_STANDARD 20)

set(architectures ${MOED_CUDA_ARCHITECTURES})
if(CUDAToolkit_VERSION VERSION_LESS 12.8)
  list(REMOVE_ITEM architectures 100 120)
endif()
foreach(architecture IN LISTS architectures)
  string(APPEND CMAKE_CUDA_FLAGS " -gencode=arch=compute_${architecture},code=sm_${architecture}")
endforeach()
string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr -Xfatbin=-compress-all")
