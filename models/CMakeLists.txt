find_package(nlohmann_json REQUIRED)

# Free of protobuf and gRPC, so that the Python package can bind it. It uses the kernels' headers
# alone, so that the client links no kernels.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(moed_models ${sources})
add_library(moed::models ALIAS moed_models)
target_link_libraries(moed_models
  PUBLIC moed_headers absl::status absl::statusor
  PRIVATE absl::strings absl::str_format nlohmann_json::nlohmann_json Threads::Threads)
# Replicas that quantize their weights must round alike on every machine. Without traps, the
# compiler can turn the rounding's comparisons into vector code.
target_compile_options(moed_models PRIVATE -ffp-contract=off -fno-trapping-math)
