#include "moed/server/transport/reflection.h"

#include <algorithm>
#include <vector>

#include "google/protobuf/descriptor.pb.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/transport/reflection.pb.h"

namespace moed::server {
namespace {

using grpc::reflection::v1::ServerReflectionRequest;
using grpc::reflection::v1::ServerReflectionResponse;

// The file, and all that it imports. False if it is null.
bool DescribeFile(const google::protobuf::FileDescriptor* file,
                  ServerReflectionResponse& response) {
  if (file == nullptr) return false;
  std::vector files = {file};
  for (size_t next = 0; next < files.size(); ++next) {
    google::protobuf::FileDescriptorProto description;
    files[next]->CopyTo(&description);
    response.mutable_file_descriptor_response()->add_file_descriptor_proto(
        description.SerializeAsString());
    for (int i = 0; i < files[next]->dependency_count(); ++i) {
      const auto* imported = files[next]->dependency(i);
      if (std::ranges::find(files, imported) == files.end()) files.push_back(imported);
    }
  }
  return true;
}

// False for a name that is not known. No message here has extensions.
bool Reflect(const ServerReflectionRequest& request, ServerReflectionResponse& response) {
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  switch (request.message_request_case()) {
    case ServerReflectionRequest::kFileByFilename:
      return DescribeFile(pool.FindFileByName(request.file_by_filename()), response);
    case ServerReflectionRequest::kFileContainingSymbol:
      return DescribeFile(pool.FindFileContainingSymbol(request.file_containing_symbol()),
                          response);
    case ServerReflectionRequest::kAllExtensionNumbersOfType:
      response.mutable_all_extension_numbers_response()->set_base_type_name(
          request.all_extension_numbers_of_type());
      return pool.FindMessageTypeByName(request.all_extension_numbers_of_type()) != nullptr;
    case ServerReflectionRequest::kListServices:
      for (const char* name :
           {"grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection", "moed.v1.Moe"}) {
        response.mutable_list_services_response()->add_service()->set_name(name);
      }
      return true;
    default:
      return false;
  }
}

}  // namespace

absl::Status ServeReflection(PublicCall& call) {
  MOED_RETURN_IF_ERROR(call.ReserveWaiting());
  while (true) {
    ServerReflectionResponse response;
    ServerReflectionRequest& request = *response.mutable_original_request();
    MOED_ASSIGN_OR_RETURN(const bool received, call.Receive(request, std::chrono::minutes(1)));
    if (!received) return absl::OkStatus();
    response.set_valid_host(request.host());
    if (!Reflect(request, response)) {
      response.mutable_error_response()->set_error_code(GRPC_STATUS_NOT_FOUND);
      response.mutable_error_response()->set_error_message("request: names nothing known here");
    }
    MOED_RETURN_IF_ERROR(call.Send(response));
  }
}

}  // namespace moed::server
