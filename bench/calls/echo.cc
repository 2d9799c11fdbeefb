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
#include <thread>

#include "absl/strings/str_cat.h"
#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"

namespace moed::bench {
namespace {

using grpc::ByteBuffer;

constexpr char kUnaryPath[] = "/moed.Echo/Unary";
constexpr char kStreamPath[] = "/moed.Echo/Stream";
constexpr int kAnySize = std::numeric_limits<int>::max();
constexpr uint64_t kLargestAnswer = 1 << 30;

std::string SocketOf(pid_t server) { return absl::StrCat("unix-abstract:moectl-echo-", server); }

// Returns `size` bytes: `head`, followed by zeros that all buffers share.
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

// One call at the server. It is its own tag on the queue, and deletes itself when it has ended.
class EchoCall {
 public:
  EchoCall(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue)
      : service_(service), queue_(queue) {
    service.RequestCall(&context_, &stream_, &queue, &queue, this);
  }

  // Starts the step that follows the one which has just completed.
  void Advance(bool ok) {
    if (step_ == kArriving) new EchoCall(service_, queue_);
    if (step_ == kFinishing) {
      delete this;
    } else if (!ok) {
      step_ = kFinishing;
      stream_.Finish(grpc::Status::OK, this);
    } else if (step_ != kReading) {
      step_ = kReading;
      stream_.Read(&request_, this);
    } else if (context_.method() == kUnaryPath) {
      step_ = kFinishing;
      stream_.WriteAndFinish(AnswerTo(request_), {}, grpc::Status::OK, this);
    } else {
      step_ = kWriting;
      stream_.Write(AnswerTo(request_), this);
    }
  }

 private:
  grpc::AsyncGenericService& service_;
  grpc::ServerCompletionQueue& queue_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  ByteBuffer request_;
  enum : uint8_t { kArriving, kReading, kWriting, kFinishing } step_ = kArriving;
};

[[noreturn]] void ServeEchoes(int port_pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  grpc::AsyncGenericService service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.AddListeningPort(SocketOf(getpid()), grpc::InsecureServerCredentials());
  builder.SetMaxReceiveMessageSize(kAnySize);
  builder.RegisterAsyncGenericService(&service);
  const std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr || write(port_pipe, &port, sizeof(port)) <= 0) _exit(1);
  const auto serve = [&] {
    new EchoCall(service, *queue);
    void* tag = nullptr;
    for (bool ok = false; queue->Next(&tag, &ok);) static_cast<EchoCall*>(tag)->Advance(ok);
  };
  for (unsigned i = 1; i < std::thread::hardware_concurrency(); ++i) std::thread(serve).detach();
  serve();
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
    stream_ = grpc::GenericStub(channel_).PrepareCall(&stream_context_, kStreamPath, &queue_);
    stream_->StartCall(this);
    Await();
  }

  bool Run() {
    if (rpc_ == Rpc::kPipelined) {
      for (const ByteBuffer& request : requests_) Write(request);
    }
    for (size_t i = 0; i < trips_.size(); ++i) {
      ByteBuffer answer;
      if (!Exchange(requests_[i], answer) || answer.Length() != trips_[i].received) return false;
    }
    return true;
  }

 private:
  // Only one step is ever under way, so the tag says nothing.
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  void Write(const ByteBuffer& request) {
    stream_->Write(request, this);
    Await();  // if it has failed, so will the next read
  }

  bool Exchange(const ByteBuffer& request, ByteBuffer& answer) {
    if (rpc_ == Rpc::kStream) Write(request);
    if (rpc_ != Rpc::kUnary) {
      stream_->Read(&answer, this);
      return Await();
    }
    grpc::ClientContext context;
    grpc::Status status;
    const auto call =
        grpc::GenericStub(channel_).PrepareUnaryCall(&context, kUnaryPath, request, &queue_);
    call->StartCall();
    call->Finish(&answer, &status, this);
    return Await() && status.ok();
  }

  const Rpc rpc_;
  const std::vector<Trip> trips_;
  std::vector<ByteBuffer> requests_;
  std::shared_ptr<grpc::Channel> channel_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext stream_context_;  // destroying it cancels the stream
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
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
