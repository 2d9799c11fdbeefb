#include "moed/client/cpp/transport/endpoint.h"

#include <algorithm>
#include <cerrno>
#include <limits>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "google/protobuf/wrappers.pb.h"
#include "grpc/grpc.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/impl/rpc_method.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/async_unary_call.h"
#include "moed/client/cpp/transport/credentials.h"
#include "moed/client/cpp/transport/forks.h"
#include "moed/client/cpp/transport/stalled_sockets.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::transport {
namespace {

constexpr char kUnreachable[] = "cannot reach a moed server at ";
constexpr absl::Duration kProbeInterval = absl::Milliseconds(250);
// How long a call may take to end after its deadline or cancellation, before its socket is suspect.
constexpr absl::Duration kPatience = absl::Milliseconds(200);
constexpr absl::Duration kErrandGrace = absl::Minutes(1);
constexpr int kMaxConnections = 64;
constexpr int kKeepaliveMs = 20'000;  // the server hangs up on pings under 5 s apart

// gRPC has no flag for a call that never left, only these texts. Were they to change, fewer calls
// would be retried, never more.
bool FailedToConnect(const grpc::Status& status) {
  constexpr const char* kCauses[] = {"failed to connect to all addresses",
                                     "connections to all backends failing", "DNS resolution failed",
                                     "errors resolving", "empty address list"};
  const std::string message = status.error_message();
  return status.error_code() == grpc::StatusCode::UNAVAILABLE &&
         std::ranges::any_of(kCauses,
                             [&](const char* cause) { return message.starts_with(cause); });
}

grpc::ChannelArguments ArgumentsFor(const Endpoint& endpoint) {
  constexpr int kNoLimit = std::numeric_limits<int>::max();
  const ClientOptions& options = endpoint.options();
  grpc::ChannelArguments arguments;
  // The server sets the limits; gRPC's default of 4 MB is less than one batch.
  arguments.SetMaxReceiveMessageSize(kNoLimit);
  arguments.SetMaxSendMessageSize(kNoLimit);
  // Despite its name, this is the time that one attempt to connect may take.
  arguments.SetInt(
      GRPC_ARG_MIN_RECONNECT_BACKOFF_MS,
      std::clamp<int64_t>(absl::ToInt64Milliseconds(options.connect_timeout), 100, kNoLimit));
  // A shell's http_proxy is meant for the internet, not for a server in the same cluster.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Finds out a host that has vanished in the middle of a call.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  // By default gRPC stops after two pings, and so in the middle of a long call.
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Or channels to one address would share a connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's retries cost every call some µs, and we need them only where gRPC picks the server.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, endpoint.is_balanced() ? 1 : 0);
  // Never with borrowed memory, which the abandoned attempt could read after the call has returned.
  arguments.SetInt(GRPC_ARG_PER_RPC_RETRY_BUFFER_SIZE, kMinBorrowedBytes - 1);
  if (endpoint.is_balanced()) arguments.SetLoadBalancingPolicyName("round_robin");
  if (!options.tls_server_name.empty() && !endpoint.is_unix_socket()) {
    arguments.SetSslTargetNameOverride(options.tls_server_name);
  }
  return arguments;
}

std::string TlsFiles(const ClientOptions& options) {
  std::string files;
  for (const std::string& path : {options.tls_ca, options.tls_cert, options.tls_key}) {
    if (!path.empty()) absl::StrAppend(&files, files.empty() ? " (TLS with " : ", ", path);
  }
  return files.empty() ? files : files + ")";
}

absl::Status Unreachable(const Endpoint& endpoint, const std::string& cause) {
  const std::string tls = endpoint.is_unix_socket() ? "" : TlsFiles(endpoint.options());
  return absl::UnavailableError(absl::StrCat(kUnreachable, endpoint.address(), tls, ": ", cause));
}

bool Blames(const absl::Status& status, int error) {
  return NeverArrived(status) &&
         absl::StrContains(status.message(), std::generic_category().message(error));
}

bool NextWithinPatience(grpc::CompletionQueue& queue, void*& tag, bool& ok) {
  return queue.AsyncNext(&tag, &ok, absl::ToChronoTime(absl::Now() + kPatience)) ==
         grpc::CompletionQueue::GOT_EVENT;
}

}  // namespace

Terms TermsWithin(absl::Duration timeout, std::stop_token stop) {
  return {.timeout = timeout, .stop = std::move(stop), .deadline = absl::Now() + timeout};
}

bool NeverArrived(const absl::Status& status) {
  return absl::IsUnavailable(status) && absl::StartsWith(status.message(), kUnreachable);
}

bool WasInterrupted(const absl::Status& status) {
  return absl::IsUnavailable(status) && !NeverArrived(status);
}

bool WasRefused(const absl::Status& status) {
  return Blames(status, ECONNREFUSED) || Blames(status, ENOENT);
}

bool MayBeFalseAlarm(const absl::Status& status) {
  return Blames(status, ENOENT) || Blames(status, EINTR);
}

Endpoint::Endpoint(std::string address, const ClientOptions& options, bool has_peers)
    : address_(std::move(address)),
      options_(options),
      has_peers_(has_peers),
      connections_to_use_(std::clamp(options.connections, 1, kMaxConnections)),
      connections_(connections_to_use_) {
  StartGrpc();
}

Endpoint::~Endpoint() { closing_.request_stop(); }

absl::StatusOr<grpc::ByteBuffer> Endpoint::Call(const std::string& path,
                                                const grpc::ByteBuffer& request, const Terms& terms,
                                                int connection) {
  return PastFalseAlarm([&] { return CallOnce(path, request, terms, connection); });
}

absl::StatusOr<grpc::ByteBuffer> Endpoint::CallOnce(const std::string& path,
                                                    const grpc::ByteBuffer& request,
                                                    const Terms& terms, int connection) {
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  MOED_ASSIGN_OR_RETURN(const auto used, Start(context, terms, connection));
  context.set_deadline(absl::ToChronoTime(terms.deadline));
  const std::stop_callback cancel(terms.stop, [&] { context.TryCancel(); });
  grpc::ByteBuffer response;
  grpc::Status status;
  // What generated stubs call.
  const std::unique_ptr<grpc::ClientAsyncResponseReader<grpc::ByteBuffer>> call(
      grpc::internal::ClientAsyncResponseReaderHelper::Create<grpc::ByteBuffer>(
          used->channel.get(), &queue, {path.c_str(), grpc::internal::RpcMethod::NORMAL_RPC},
          &context, request));
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  spinner_.Wait(
      [&] {
        return queue.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
               grpc::CompletionQueue::GOT_EVENT;
      },
      [&] {
        while (!NextWithinPatience(queue, tag, ok)) {
          if (terms.stop.stop_requested() || absl::Now() >= terms.deadline) {
            return AwaitEnd(queue, tag, ok);
          }
        }
      });
  MOED_RETURN_IF_ERROR(Conclude(status, *used, terms));
  return response;
}

absl::Status Endpoint::Call(const Message& request, Message& response, const Terms& terms) {
  MOED_ASSIGN_OR_RETURN(const grpc::ByteBuffer sent, Encode(request));
  MOED_ASSIGN_OR_RETURN(grpc::ByteBuffer received, Call(FindMethod(request)->path, sent, terms));
  return Decode(received, response);
}

absl::Status Endpoint::CheckHealth(const Terms& terms) {
  // These two have the fields of grpc.health.v1's messages, which a program may also link.
  google::protobuf::StringValue service;
  google::protobuf::Int32Value serving;
  constexpr int kServing = 1;
  service.set_value("moed.v1.Moe");
  MOED_ASSIGN_OR_RETURN(const grpc::ByteBuffer sent, Encode(service));
  MOED_ASSIGN_OR_RETURN(grpc::ByteBuffer received,
                        Call("/grpc.health.v1.Health/Check", sent, terms));
  MOED_RETURN_IF_ERROR(Decode(received, serving));
  if (serving.value() == kServing) return absl::OkStatus();
  return absl::UnavailableError(address_ + " is NOT_SERVING");
}

absl::StatusOr<std::shared_ptr<const Connection>> Endpoint::Start(grpc::ClientContext& context,
                                                                  const Terms& terms,
                                                                  int connection) {
  if (terms.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
  if (!IsPrintableAscii(terms.request_id)) {
    return absl::InvalidArgumentError("request_id: is not printable ASCII");
  }
  MOED_ASSIGN_OR_RETURN(std::shared_ptr<const Connection> used, Connect(connection));
  if (!used->authorization.empty()) context.AddMetadata("authorization", used->authorization);
  if (!terms.request_id.empty()) context.AddMetadata("x-request-id", terms.request_id);
  return used;
}

absl::Status Endpoint::Conclude(const grpc::Status& status, const Connection& used,
                                const Terms& terms) {
  if (silent_) silent_ = false;
  if (status.ok()) return absl::OkStatus();
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  if (code == absl::StatusCode::kDeadlineExceeded) return TimedOut(terms, &used);
  if (code == absl::StatusCode::kUnauthenticated) Discard(used);  // to read the token again
  // A server that stops cancels the calls that it will not finish.
  if (code != absl::StatusCode::kUnavailable && code != absl::StatusCode::kCancelled) {
    return {code, status.error_message()};
  }
  if (terms.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
  // Either side's timer may cancel a call just before the other's fires.
  if (absl::Now() + absl::Milliseconds(2) >= terms.deadline) return TimedOut(terms, &used);
  const bool never_left = FailedToConnect(status);
  if (never_left || !is_balanced()) {
    Discard(used);
    MarkDown();
  }
  if (never_left) return Unreachable(*this, status.error_message());
  return absl::UnavailableError(
      absl::StrCat(address_, " did not finish the call: ", status.error_message()));
}

void Endpoint::AwaitEnd(grpc::CompletionQueue& queue, void*& tag, bool& ok) const {
  while (!NextWithinPatience(queue, tag, ok)) CutStalledSockets(address_);
}

absl::Status Endpoint::TimedOut(const Terms& terms, const Connection* used) {
  silent_ = true;
  if (!is_balanced()) {
    MarkDown();
  } else if (used != nullptr && used->channel->GetState(false) == GRPC_CHANNEL_READY) {
    // A new channel leaves out a frozen server, which never finishes the handshake.
    Discard(*used);
  }
  return absl::DeadlineExceededError(
      absl::StrCat("no answer from ", address_, " within ", absl::FormatDuration(terms.timeout)));
}

void Endpoint::Later(absl::Duration delay, std::function<void()> chore) {
  chores_.Post(std::move(chore), delay);
}

Terms Endpoint::ChoreTerms() const {
  return TermsWithin(options_.connect_timeout, closing_.get_token());
}

void Endpoint::Detach(const Terms& callers, std::function<void(const Terms&)> errand) {
  Terms terms = callers;
  terms.stop = closing_.get_token();
  terms.deadline += kErrandGrace;
  errands_.Post([terms = std::move(terms), errand = std::move(errand)] { errand(terms); });
}

absl::StatusOr<std::shared_ptr<const Connection>> Endpoint::Connect(int index) {
  const std::lock_guard lock(mutex_);
  if (connections_[index] != nullptr) return connections_[index];
  MOED_ASSIGN_OR_RETURN(const Credentials read, ReadCredentials(options_));
  if (!read.token.empty() && !read.tls && !options_.insecure && !StaysOnHost(address_)) {
    return absl::InvalidArgumentError(absl::StrCat(
        options_.token_file, ": its token would go to ", address_,
        " in clear text; use TLS, or allow that with `insecure` (--insecure in moectl)"));
  }
  const auto security = read.tls && !is_unix_socket()
                            ? grpc::SslCredentials({read.ca, read.key, read.cert})
                            : grpc::InsecureChannelCredentials();
  Connection made = {grpc::CreateCustomChannel(address_, security, ArgumentsFor(*this)),
                     read.token.empty() ? "" : "Bearer " + read.token};
  if (made.channel->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_IDLE) {
    return Unreachable(*this, "the address is malformed");
  }
  return connections_[index] = std::make_shared<const Connection>(std::move(made));
}

void Endpoint::Discard(const Connection& failed) {
  std::vector<std::shared_ptr<const Connection>> discarded(connections_.size());
  const std::lock_guard lock(mutex_);
  const auto is_failed = [&](const auto& connection) { return connection.get() == &failed; };
  if (std::ranges::none_of(connections_, is_failed)) return;
  std::ranges::swap_ranges(connections_, discarded);
}

// The first probe is at once, since a timeout may mean no more than a short deadline.
void Endpoint::MarkDown() {
  if (!has_peers_) return;
  down_ = true;
  if (!probing_.exchange(true)) Later(absl::ZeroDuration(), [this] { Probe(); });
}

void Endpoint::Probe() {
  if (!CheckHealth(ChoreTerms()).ok()) return Later(kProbeInterval, [this] { Probe(); });
  down_ = false;
  probing_ = false;
  if (down_) MarkDown();  // another call has failed between those two lines
}

void Endpoint::Recheck() {
  if (down_ && CheckHealth(TermsWithin(kProbeInterval)).ok()) down_ = false;
}

}  // namespace moed::transport
