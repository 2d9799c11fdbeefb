find_package(GTest REQUIRED)
include(GoogleTest)

# Test code is bound by compile time, not by its own speed.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)

add_subdirectory(reference)
add_subdirectory(kernels)
if(MOED_SERVICE)
  add_subdirectory(support)
  add_subdirectory(models)
  add_subdirectory(server)
  add_subdirectory(client)
  add_subdirectory(soak)
  add_subdirectory(fuzz)
endif()
