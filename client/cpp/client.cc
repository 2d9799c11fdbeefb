#include "moed/client/cpp/client.h"

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/pool/forward_calls.h"
#include "moed/client/cpp/transport/forks.h"
#include "moed/client/cpp/transport/load.h"
#include "moed/client/cpp/transport/messages.h"
#include "moed/client/cpp/transport/placed_call.h"
#include "moed/client/cpp/transport/servers.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/v1/moe.pb.h"

namespace moed {
namespace {

using google::protobuf::Message;

absl::Status CallAnyServer(transport::Servers& servers, const Message& request, Message& response,
                           const CallOptions& options, const transport::Terms& terms) {
  const transport::Method* method = transport::FindMethod(request);
  if (method == nullptr || method->response != response.GetDescriptor()) {
    return absl::InvalidArgumentError(absl::StrCat("no unary method takes ", request.GetTypeName(),
                                                   " and returns ", response.GetTypeName()));
  }
  if (method->request == v1::GetLoadRequest::descriptor()) {
    v1::GetLoadRequest asked;
    v1::GetLoadResponse sum;
    asked.CopyFrom(request);
    MOED_RETURN_IF_ERROR(transport::SumLoad(servers, asked, sum, terms));
    response.CopyFrom(sum);
    return absl::OkStatus();
  }
  if (const auto* forward = dynamic_cast<const v1::ForwardRequest*>(&request)) {
    return pool::Forward(servers, *forward, dynamic_cast<v1::ForwardResponse&>(response), options,
                         terms);
  }
  const auto choice = method->is_op ? transport::Choice::kNextInTurn : transport::Choice::kHome;
  return servers.Try(request, choice, terms, [&](transport::Server& server) {
    return transport::CallUnary(server, *method, request, response, options, terms);
  });
}

}  // namespace

Client::Client(const std::string& address, const ClientOptions& options)
    : servers_(transport::Servers::Make(address, options)) {}

absl::Status Client::Call(const Message& request, Message& response,
                          const CallOptions& options) const {
  return CallAnyServer(*servers_, request, response, options, servers_->TermsFor(options));
}

void Client::Start(const Message& request, Message& response, CallOptions options,
                   std::function<void(const absl::Status&)> done) const {
  if (transport::IsForkedChild()) return done(transport::CheckNotForked());
  transport::Terms terms = servers_->TermsFor(options);
  servers_->task_pool().Post([&servers = *servers_, &request, &response,
                              options = std::move(options), terms = std::move(terms),
                              done = std::move(done)] {
    done(CallAnyServer(servers, request, response, options, terms));
  });
}

absl::StatusOr<std::map<std::string, v1::GetInfoResponse>> Client::GetInfoOfEach(
    const CallOptions& options) const {
  return transport::InfoOfEach(*servers_, servers_->TermsFor(options));
}

absl::Status Client::CheckHealth(const CallOptions& options) const {
  return servers_->CheckHealth(servers_->TermsFor(options));
}

const std::string& Client::address() const { return servers_->address(); }

const google::protobuf::ServiceDescriptor& MoeService() {
  // Naming a message of moe.proto makes the linker keep that file's descriptors.
  return *v1::ExchangeRequest::descriptor()->file()->service(0);
}

}  // namespace moed
