# find_package(CUDAToolkit VERSION QUIET), for this build and for find_package(moed).
#
# In a project that requires 3.25, CMake 3.25.1 (Debian 12's) marks the nvToolsExt library as
# deprecated even where a toolkit no longer has it, and fails.
macro(moed_find_cuda_toolkit version)
  set(_moed_minimum ${CMAKE_MINIMUM_REQUIRED_VERSION})
  set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
  find_package(CUDAToolkit ${version} QUIET)
  set(CMAKE_MINIMUM_REQUIRED_VERSION ${_moed_minimum})
endmacro()
