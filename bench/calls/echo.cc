// A request starts with the size of the answer that it wants.

#include "moed/bench/calls/echo.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <limits>

#include "absl/strings/str_cat.h"
#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/impl/client_unary_call.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/support/method_handler.h"
#include "grpcpp/support/sync_stream.h"

namespace moed::bench {
namespace {

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;

constexpr char kUnaryPath[] = "/moed.Echo/Unary";
constexpr char kStreamPath[] = "/moed.Echo/Stream";
constexpr int kAnySize = std::numeric_limits<int>::max();
constexpr uint64_t kLargestAnswer = 1 << 30;

std::string SocketOf(pid_t server) { return absl::StrCat("unix-abstract:moectl-echo-", server); }

// `head` and then zeros, `size` bytes in all, which are not copied.
ByteBuffer Filled(const grpc::Slice& head, size_t size) {
  static const std::string& zeros = *new std::string(4 << 20, '\0');
  std::vector<grpc::Slice> slices = {head};
  for (size_t done = head.size(); done < size; done += slices.back().size()) {
    slices.emplace_back(zeros.data(), std::min(zeros.size(), size - done),
                        grpc::Slice::STATIC_SLICE);
  }
  return {slices.data(), slices.size()};
}

ByteBuffer AnswerTo(const ByteBuffer& request) {
  std::vector<grpc::Slice> slices;
  uint64_t size = 0;
  size_t read = 0;
  if (!request.Dump(&slices).ok()) slices.clear();
  for (size_t i = 0; i < slices.size() && read < sizeof(size); ++i) {
    const size_t more = std::min(slices[i].size(), sizeof(size) - read);
    std::memcpy(reinterpret_cast<char*>(&size) + read, slices[i].begin(), more);
    read += more;
  }
  return Filled({}, std::min(size, kLargestAnswer));
}

// Registered as generated code registers a service.
class EchoService final : public grpc::Service {
 public:
  EchoService() {
    namespace internal = grpc::internal;
    AddMethod(new internal::RpcServiceMethod(
        kUnaryPath, RpcMethod::NORMAL_RPC,
        new internal::RpcMethodHandler<EchoService, ByteBuffer, ByteBuffer>(Unary, this)));
    AddMethod(new internal::RpcServiceMethod(
        kStreamPath, RpcMethod::BIDI_STREAMING,
        new internal::BidiStreamingHandler<EchoService, ByteBuffer, ByteBuffer>(Streamed, this)));
  }

 private:
  static grpc::Status Unary(EchoService* /*service*/, grpc::ServerContext* /*context*/,
                            const ByteBuffer* request, ByteBuffer* response) {
    *response = AnswerTo(*request);
    return grpc::Status::OK;
  }

  static grpc::Status Streamed(EchoService* /*service*/, grpc::ServerContext* /*context*/,
                               grpc::ServerReaderWriter<ByteBuffer, ByteBuffer>* stream) {
    ByteBuffer request;
    while (stream->Read(&request) && stream->Write(AnswerTo(request))) {
    }
    return grpc::Status::OK;
  }
};

[[noreturn]] void ServeEchoes(int port_pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  EchoService service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.AddListeningPort(SocketOf(getpid()), grpc::InsecureServerCredentials());
  builder.SetMaxReceiveMessageSize(kAnySize);
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 64);  // or it keeps ending threads
  builder.RegisterService(&service);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server != nullptr && write(port_pipe, &port, sizeof(port)) > 0) server->Wait();
  _exit(1);
}

class EchoClient {
 public:
  EchoClient(const std::string& address, Rpc rpc, const std::vector<Trip>& trips)
      : rpc_(rpc), trips_(trips) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(kAnySize);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    channel_ = grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
    for (const Trip& trip : trips) {
      const uint64_t wanted = trip.received;
      requests_.push_back(Filled({&wanted, sizeof(wanted)}, trip.sent));
    }
    if (rpc == Rpc::kUnary) return;
    stream_.reset(grpc::internal::ClientReaderWriterFactory<ByteBuffer, ByteBuffer>::Create(
        channel_.get(), {kStreamPath, RpcMethod::BIDI_STREAMING}, &stream_context_));
  }

  ~EchoClient() {
    if (stream_ != nullptr && stream_->WritesDone()) stream_->Finish();
  }

  bool Run() {
    if (rpc_ == Rpc::kPipelined) {
      for (const ByteBuffer& request : requests_) stream_->Write(request);
    }
    for (size_t i = 0; i < trips_.size(); ++i) {
      ByteBuffer answer;
      if (!Exchange(requests_[i], answer) || answer.Length() != trips_[i].received) return false;
    }
    return true;
  }

 private:
  bool Exchange(const ByteBuffer& request, ByteBuffer& answer) {
    if (rpc_ == Rpc::kStream) stream_->Write(request);
    if (rpc_ != Rpc::kUnary) return stream_->Read(&answer);
    grpc::ClientContext context;
    return grpc::internal::BlockingUnaryCall(channel_.get(), {kUnaryPath, RpcMethod::NORMAL_RPC},
                                             &context, request, &answer)
        .ok();
  }

  const Rpc rpc_;
  const std::vector<Trip> trips_;
  std::vector<ByteBuffer> requests_;
  std::shared_ptr<grpc::Channel> channel_;
  grpc::ClientContext stream_context_;
  std::unique_ptr<grpc::ClientReaderWriter<ByteBuffer, ByteBuffer>> stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<EchoServer>> EchoServer::Start() {
  int port_pipe[2];
  if (pipe(port_pipe) != 0) return absl::ErrnoToStatus(errno, "cannot start the echo server");
  const pid_t child = fork();
  if (child == 0) ServeEchoes(port_pipe[1]);
  close(port_pipe[1]);
  int port = 0;
  const bool serves = read(port_pipe[0], &port, sizeof(port)) == sizeof(port);
  close(port_pipe[0]);
  if (!serves) return absl::UnavailableError("cannot start the echo server");
  return std::make_unique<EchoServer>(child, port);
}

EchoServer::~EchoServer() {
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
}

Step EchoServer::Connect(bool unix_socket, Rpc rpc, const std::vector<Trip>& trips) const {
  const std::string address = unix_socket ? SocketOf(child_) : absl::StrCat("127.0.0.1:", port_);
  return [client = std::make_shared<EchoClient>(address, rpc, trips)] {
    return client->Run() ? absl::OkStatus() : absl::InternalError("the echo failed");
  };
}

}  // namespace moed::bench
