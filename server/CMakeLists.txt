find_package(CLI11 REQUIRED)
find_package(OpenSSL REQUIRED GLOBAL)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)
# Its CMake package needs the libraries of its push client, which we do not use.
find_library(MOED_PROMETHEUS prometheus-cpp-core REQUIRED)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
foreach(name health reflection)
  set(stem ${generated}/moed/server/transport/${name}.pb)
  add_custom_command(
    OUTPUT ${stem}.cc ${stem}.h
    COMMAND ${MOED_PROTOC} -Imoed/server=${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated}
            ${CMAKE_CURRENT_SOURCE_DIR}/transport/${name}.proto
    DEPENDS transport/${name}.proto
    COMMENT "Generating the ${name} messages")
  list(APPEND messages ${stem}.cc)
endforeach()
set_source_files_properties(${messages} PROPERTIES COMPILE_OPTIONS "-w;$<$<CONFIG:Release>:-O1>")

file(GLOB sources CONFIGURE_DEPENDS *.cc rpc/*.cc runtime/*.cc runtime/*/*.cc transport/*.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
if(MOED_WITH_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS runtime/devices/cuda/*.cc runtime/devices/cuda/*.cu)
  list(APPEND sources ${cuda_sources})
endif()
add_library(moed_server STATIC ${sources} ${messages})
target_include_directories(moed_server SYSTEM PUBLIC ${generated})
target_compile_definitions(moed_server PUBLIC MOED_VERSION="${PROJECT_VERSION}")
target_link_libraries(moed_server
  PUBLIC moed_kernels moed_models moed_proto absl::inlined_vector absl::strings
  PRIVATE absl::cleanup absl::hash absl::str_format absl::synchronization absl::time
          CLI11::CLI11 spdlog::spdlog nlohmann_json::nlohmann_json
          OpenSSL::SSL ${MOED_PROMETHEUS})

add_executable(moed main.cc)
target_link_libraries(moed PRIVATE moed_server)
