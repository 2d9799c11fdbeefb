find_package(PkgConfig REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(MOED_CRYPTO REQUIRED IMPORTED_TARGET GLOBAL libcrypto)
# Its CMake package also needs what only its push library uses.
pkg_check_modules(MOED_PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-pull)
find_library(MOED_GRPC_REFLECTION grpc++_reflection HINTS ${MOED_GRPC_LIBRARY_DIRS} REQUIRED)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(health ${generated}/moed/server/transport/health.pb)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${health}.cc ${health}.h
  COMMAND ${MOED_PROTOC} -Imoed/server=${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/transport/health.proto
  DEPENDS transport/health.proto
  COMMENT "Generating the health messages")
set_source_files_properties(${health}.cc PROPERTIES COMPILE_OPTIONS "-w;-O1")

file(GLOB sources CONFIGURE_DEPENDS *.cc model/*.cc rpc/*.cc runtime/*.cc transport/*.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
if(MOED_WITH_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS runtime/cuda/*.cc runtime/cuda/*.cu)
  list(APPEND sources ${cuda_sources})
endif()
add_library(moed_server STATIC ${sources} ${health}.cc)
target_include_directories(moed_server SYSTEM PUBLIC ${generated})
target_compile_definitions(moed_server PUBLIC MOED_VERSION="${PROJECT_VERSION}")
target_link_libraries(moed_server
  PUBLIC moed_kernels moed_models moed_proto absl::inlined_vector absl::strings
  PRIVATE ${MOED_GRPC_REFLECTION} absl::cleanup absl::hash absl::str_format absl::synchronization
          spdlog::spdlog nlohmann_json::nlohmann_json PkgConfig::MOED_CRYPTO PkgConfig::MOED_PROMETHEUS)

add_executable(moed main.cc)
target_link_libraries(moed PRIVATE moed_server)
