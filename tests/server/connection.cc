#include "moed/tests/server/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/impl/client_unary_call.h>
#include <grpcpp/support/sync_stream.h>

#include <utility>

#include "moed/server/transport/health.pb.h"

namespace moed::test {
namespace {

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;

ByteBuffer BufferOf(const std::string& text) {
  const grpc::Slice bytes(text);
  return {&bytes, 1};
}

std::string TextOf(const ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  if (!buffer.Dump(&slices).ok()) return "";
  std::string text;
  text.reserve(buffer.Length());
  for (const grpc::Slice& slice : slices) {
    text.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  return text;
}

absl::Status StatusOf(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

void Prepare(grpc::ClientContext& context, const ConnectionOptions& options,
             std::chrono::microseconds timeout) {
  context.set_deadline(std::chrono::system_clock::now() + timeout);
  for (const auto& [name, value] : options.headers) context.AddMetadata(name, value);
}

absl::StatusOr<std::string> CallOnce(grpc::Channel& channel, grpc::ClientContext& context,
                                     const std::string& path, const std::string& request) {
  ByteBuffer response;
  const grpc::Status status = grpc::internal::BlockingUnaryCall(
      &channel, {path.c_str(), RpcMethod::NORMAL_RPC}, &context, BufferOf(request), &response);
  if (!status.ok()) return StatusOf(status);
  return TextOf(response);
}

std::string RequestIdOf(const grpc::ClientContext& context) {
  for (const auto* metadata :
       {&context.GetServerInitialMetadata(), &context.GetServerTrailingMetadata()}) {
    const auto found = metadata->find("x-request-id");
    if (found != metadata->end()) return {found->second.data(), found->second.size()};
  }
  return "";
}

}  // namespace

Connection::Connection(const std::string& address, ConnectionOptions options)
    : options_(std::move(options)) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // a socket of its own
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, options_.fixed_window ? 0 : 1);
  if (options_.pings_often) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 800);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  channel_ = grpc::CreateCustomChannel(
      address,
      options_.roots.empty()
          ? grpc::InsecureChannelCredentials()
          : grpc::SslCredentials({options_.roots, options_.key, options_.certificate}),
      arguments);
}

absl::Status Connection::Call(const std::string& method, const Message& request, Message& response,
                              std::chrono::microseconds timeout, std::string* request_id) const {
  grpc::ClientContext context;
  Prepare(context, options_, timeout);
  const absl::StatusOr<std::string> bytes =
      CallOnce(*channel_, context, method.starts_with('/') ? method : "/moed.v1.Moe/" + method,
               request.SerializeAsString());
  if (request_id != nullptr) *request_id = RequestIdOf(context);
  if (!bytes.ok() || response.ParseFromString(*bytes)) return bytes.status();
  return absl::DataLossError("the response does not parse");
}

absl::StatusOr<std::string> Connection::CallRaw(const std::string& path,
                                                const std::string& request) const {
  grpc::ClientContext context;
  Prepare(context, options_, kPatience);
  return CallOnce(*channel_, context, path, request);
}

struct Exchange::State {
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<ByteBuffer, ByteBuffer>> stream;
};

Exchange::Exchange(const Connection& connection, const char* path)
    : state_(std::make_unique<State>()) {
  Prepare(state_->context, connection.options_, Connection::kPatience);
  state_->stream.reset(grpc::internal::ClientReaderWriterFactory<ByteBuffer, ByteBuffer>::Create(
      connection.channel_.get(), {path, RpcMethod::BIDI_STREAMING}, &state_->context));
}

Exchange::~Exchange() {
  if (state_->stream == nullptr) return;
  state_->context.TryCancel();
  Finish().IgnoreError();
}

bool Exchange::Send(const std::string& message) { return state_->stream->Write(BufferOf(message)); }

bool Exchange::Receive(google::protobuf::Message& message) {
  ByteBuffer bytes;
  return state_->stream->Read(&bytes) && message.ParseFromString(TextOf(bytes));
}

absl::Status Exchange::Finish() {
  const auto stream = std::move(state_->stream);
  stream->WritesDone();
  for (ByteBuffer unread; stream->Read(&unread);) unread.Clear();
  return StatusOf(stream->Finish());
}

std::string Health(const Connection& connection, const std::string& service) {
  grpc::health::v1::HealthCheckRequest request;
  request.set_service(service);
  grpc::health::v1::HealthCheckResponse response;
  const absl::Status status = connection.Call("/grpc.health.v1.Health/Check", request, response);
  if (!status.ok()) return status.ToString();
  return grpc::health::v1::HealthCheckResponse::ServingStatus_Name(response.status());
}

}  // namespace moed::test
