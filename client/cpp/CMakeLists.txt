# The headers in this folder are public; those in its subfolders are not.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(moed_client ${sources})
add_library(moed::client ALIAS moed_client)
target_link_libraries(moed_client
  PUBLIC moed_models moed_proto absl::span absl::strings absl::time
  PRIVATE absl::cleanup absl::function_ref absl::str_format Threads::Threads ${CMAKE_DL_LIBS})
