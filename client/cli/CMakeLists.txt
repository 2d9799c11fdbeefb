find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(moed_safetensors STATIC replace_file.cc safetensors.cc)
target_link_libraries(moed_safetensors PUBLIC moed_client PRIVATE nlohmann_json::nlohmann_json)

add_library(moed_planner STATIC planner.cc)
target_link_libraries(moed_planner PUBLIC moed_models PRIVATE absl::strings)

file(GLOB bench_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/bench/calls/*.cc)
add_executable(moectl command_line.cc main.cc place_command.cc run_command.cc ${bench_sources})
target_link_libraries(moectl PRIVATE moed_planner moed_safetensors absl::str_format absl::synchronization
  CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(moectl PRIVATE MOED_VERSION="${PROJECT_VERSION}")
