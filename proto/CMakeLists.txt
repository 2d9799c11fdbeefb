# Not pkg-config, which takes minutes to follow the dependencies of a current abseil.
find_package(gRPC CONFIG REQUIRED)
find_program(MOED_PROTOC protoc REQUIRED)
find_program(MOED_GRPC_PLUGIN grpc_cpp_plugin REQUIRED)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
foreach(name tensor options ops forward buffers info moe)
  list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/moed/v1/${name}.proto)
  list(APPEND outputs ${generated}/moed/v1/${name}.pb.cc ${generated}/moed/v1/${name}.pb.h)
endforeach()
list(APPEND outputs ${generated}/moed/v1/moe.grpc.pb.cc ${generated}/moed/v1/moe.grpc.pb.h)

add_custom_command(
  OUTPUT ${outputs}
  COMMAND ${MOED_PROTOC} -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated} ${protos}
  COMMAND ${MOED_PROTOC} -I${CMAKE_CURRENT_SOURCE_DIR} --grpc_out=${generated}
          --plugin=protoc-gen-grpc=${MOED_GRPC_PLUGIN} ${CMAKE_CURRENT_SOURCE_DIR}/moed/v1/moe.proto
  DEPENDS ${protos}
  COMMENT "Generating the moed.v1 messages and service")

add_library(moed_proto STATIC ${outputs})
add_library(moed::proto ALIAS moed_proto)
target_include_directories(moed_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(moed_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
set_target_properties(moed_proto PROPERTIES UNITY_BUILD OFF)  # the files' static names clash
# Generated code gains nothing from -O3, which is much slower to compile.
target_compile_options(moed_proto PRIVATE -w $<$<CONFIG:Release>:-O1>)
