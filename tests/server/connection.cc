#include "moed/tests/server/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <atomic>
#include <utility>

#include "moed/server/transport/health.pb.h"

namespace moed::test {
namespace {

using grpc::ByteBuffer;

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

absl::StatusOr<std::string> CallOnce(const std::shared_ptr<grpc::Channel>& channel,
                                     grpc::ClientContext& context, const std::string& path,
                                     const std::string& request) {
  ByteBuffer response;
  grpc::Status status;
  grpc::CompletionQueue queue;
  const auto call =
      grpc::GenericStub(channel).PrepareUnaryCall(&context, path, BufferOf(request), &queue);
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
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
      CallOnce(channel_, context, method.starts_with('/') ? method : "/moed.v1.Moe/" + method,
               request.SerializeAsString());
  if (request_id != nullptr) *request_id = RequestIdOf(context);
  if (!bytes.ok() || response.ParseFromString(*bytes)) return bytes.status();
  return absl::DataLossError("the response does not parse");
}

absl::StatusOr<std::string> Connection::CallRaw(const std::string& path,
                                                const std::string& request) const {
  grpc::ClientContext context;
  Prepare(context, options_, kPatience);
  return CallOnce(channel_, context, path, request);
}

struct Exchange::State {
  enum class Outcome : uint8_t { kPending, kDone, kFailed };

  // Calls start(tag) and waits for that step. Two threads may wait, and take each other's events.
  template <typename Start>
  bool Await(Start start) {
    std::atomic<Outcome> outcome = Outcome::kPending;
    ++steps_seen;
    start(&outcome);
    while (outcome == Outcome::kPending) {
      void* tag = nullptr;
      bool ok = false;
      const auto soon = std::chrono::system_clock::now() + std::chrono::milliseconds(5);
      if (queue.AsyncNext(&tag, &ok, soon) != grpc::CompletionQueue::GOT_EVENT) continue;
      ++steps_seen;
      *static_cast<std::atomic<Outcome>*>(tag) = ok ? Outcome::kDone : Outcome::kFailed;
    }
    return outcome == Outcome::kDone;
  }

  bool Read(ByteBuffer& bytes) {
    return Await([&](void* tag) { stream->Read(&bytes, tag); });
  }

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  // Orders a step's start before its event for ThreadSanitizer, which cannot see the queue's lock.
  std::atomic<int> steps_seen = 0;
};

Exchange::Exchange(const Connection& connection, const char* path)
    : state_(std::make_unique<State>()) {
  Prepare(state_->context, connection.options_, Connection::kPatience);
  state_->stream =
      grpc::GenericStub(connection.channel_).PrepareCall(&state_->context, path, &state_->queue);
  state_->Await([&](void* tag) { state_->stream->StartCall(tag); });
}

Exchange::~Exchange() {
  if (state_->stream == nullptr) return;
  state_->context.TryCancel();
  Finish().IgnoreError();
}

bool Exchange::Send(const std::string& message) {
  return state_->Await([&](void* tag) { state_->stream->Write(BufferOf(message), tag); });
}

bool Exchange::Receive(google::protobuf::Message& message) {
  ByteBuffer bytes;
  return state_->Read(bytes) && message.ParseFromString(TextOf(bytes));
}

absl::Status Exchange::Finish() {
  state_->Await([&](void* tag) { state_->stream->WritesDone(tag); });
  for (ByteBuffer unread; state_->Read(unread);) unread.Clear();
  grpc::Status status;
  state_->Await([&](void* tag) { state_->stream->Finish(&status, tag); });
  state_->stream = nullptr;
  return StatusOf(status);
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
