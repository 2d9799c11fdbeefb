# The fuzz targets under libFuzzer, ASan and UBSan. A project of its own, since it needs clang and
# compiles only what they reach. tests/fuzz/run.sh builds and runs it.
cmake_minimum_required(VERSION 3.25)
project(moed_fuzz LANGUAGES CXX)

file(REAL_PATH ../../.. root)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

find_package(absl REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Protobuf REQUIRED)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include)
file(CREATE_LINK ${root} ${PROJECT_BINARY_DIR}/include/moed SYMBOLIC)
include_directories(${PROJECT_BINARY_DIR}/include)
link_libraries(absl::statusor absl::strings absl::str_format absl::hash)
# The distribution's libraries have g++'s mangled names, which later versions of clang depart from.
add_compile_options(-fclang-abi-compat=17)
# Warnings are the usual build's business.
add_compile_options(-w -O1 -ffp-contract=off)

# Parsing is protobuf's work, so its generated code comes uninstrumented from the usual build.
set(MOED_BUILD_DIR ${root}/build CACHE PATH "A build of moed that has made moed_proto")
add_library(messages STATIC IMPORTED)
set_target_properties(messages PROPERTIES IMPORTED_LOCATION ${MOED_BUILD_DIR}/proto/libmoed_proto.a)
target_include_directories(messages INTERFACE ${MOED_BUILD_DIR}/proto/generated)
target_link_libraries(messages INTERFACE protobuf::libprotobuf)

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -gline-tables-only -D_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})

file(GLOB_RECURSE model_sources CONFIGURE_DEPENDS ${root}/models/*.cc)
add_library(model STATIC ${model_sources})
target_link_libraries(model PUBLIC nlohmann_json::nlohmann_json)

add_executable(fuzz_config ../config_fuzzer.cc)
target_link_libraries(fuzz_config PRIVATE model)

add_executable(fuzz_safetensors ../safetensors_fuzzer.cc
  ${root}/client/cli/replace_file.cc ${root}/client/cli/safetensors.cc ${root}/client/cpp/tensors.cc)
target_link_libraries(fuzz_safetensors PRIVATE messages model)

# Highway includes a kernel's source once for each target, which rules out a unity build.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${root}/kernels/*.cc)
add_library(kernels STATIC ${kernel_sources})
set_target_properties(kernels PROPERTIES UNITY_BUILD OFF)
target_compile_definitions(kernels PUBLIC MOED_WITH_CUDA=0 PRIVATE HWY_COMPILE_ONLY_STATIC)
target_compile_options(kernels PRIVATE -march=native)
target_link_libraries(kernels PRIVATE hwy::hwy)

file(GLOB server_sources CONFIGURE_DEPENDS
  ${root}/server/rpc/*.cc ${root}/server/runtime/*.cc ${root}/server/runtime/*/*.cc)
set_source_files_properties(${root}/server/runtime/lanes/placement.cc PROPERTIES
  COMPILE_DEFINITIONS PlaceOperands=PlaceWithoutGaps)
add_library(server STATIC ${server_sources})
target_compile_definitions(server PUBLIC MOED_VERSION="fuzz")
target_link_libraries(server PUBLIC kernels messages model)

add_executable(fuzz_request
  ../request_fuzzer.cc ../request_maker.cc ../watched_device.cc guarded_placement.cc)
target_compile_definitions(fuzz_request PRIVATE
  MOED_FUZZ_SANITIZED MOED_FUZZ_MODEL="${root}/tests/cases/layers/granite/model")
# The fuzzer should follow the server's branches, not those that make its input.
target_compile_options(fuzz_request PRIVATE -fno-sanitize=all)
target_link_libraries(fuzz_request PRIVATE server)
