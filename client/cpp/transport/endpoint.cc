#include "moed/client/cpp/transport/endpoint.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "google/protobuf/wrappers.pb.h"
#include "grpc/grpc.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/security/credentials.h"
#include "moed/client/cpp/transport/credentials.h"
#include "moed/client/cpp/transport/forks.h"
#include "moed/client/cpp/transport/stalled_sockets.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::transport {
namespace {

constexpr char kNeverArrived[] = "moed/never-arrived";  // a payload that marks a status
constexpr char kHealthPath[] = "/grpc.health.v1.Health/Check";
constexpr absl::Duration kProbeInterval = absl::Milliseconds(250);
// How long a call may take to end after its deadline or cancellation, before its socket is suspect.
constexpr absl::Duration kPatience = absl::Milliseconds(200);
constexpr absl::Duration kErrandGrace = absl::Minutes(1);
constexpr absl::Duration kStopCheckInterval = absl::Milliseconds(20);  // while connecting
constexpr int kMaxConnections = 64;
constexpr int kKeepaliveMs = 20'000;  // the server hangs up on pings under 5 s apart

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
  // Pings detect a host that has vanished in the middle of a call.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  // By default gRPC stops after two pings, and so in the middle of a long call.
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Without this, channels to the same address would share one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's retries cost every call some µs, and we need them only where gRPC picks the server.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, endpoint.is_balanced() ? 1 : 0);
  // A message that borrows the caller's memory must not be retried, because the abandoned attempt
  // could read that memory after the call has returned.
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
  absl::Status status = absl::UnavailableError(
      absl::StrCat("cannot reach a moed server at ", endpoint.address(), tls, ": ", cause));
  status.SetPayload(kNeverArrived, absl::Cord());
  return status;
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
  return status.GetPayload(kNeverArrived).has_value();
}

bool WasInterrupted(const absl::Status& status) {
  return absl::IsUnavailable(status) && !NeverArrived(status);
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
  grpc::ClientContext context;
  MOED_ASSIGN_OR_RETURN(const auto used, Start(context, terms, connection));
  grpc::ByteBuffer response;
  const grpc::Status status = Unary(*used, context, path, request, response, terms);
  MOED_RETURN_IF_ERROR(Conclude(status, *used, terms));
  return response;
}

grpc::Status Endpoint::Unary(const Connection& used, grpc::ClientContext& context,
                             const std::string& path, const grpc::ByteBuffer& request,
                             grpc::ByteBuffer& response, const Terms& terms) {
  grpc::CompletionQueue queue;
  context.set_deadline(absl::ToChronoTime(terms.deadline));
  const std::stop_callback cancel(terms.stop, [&] { context.TryCancel(); });
  grpc::Status status;
  const auto call =
      grpc::GenericStub(used.channel).PrepareUnaryCall(&context, path, request, &queue);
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
  return status;
}

absl::Status Endpoint::Call(const Message& request, Message& response, const Terms& terms) {
  MOED_ASSIGN_OR_RETURN(const grpc::ByteBuffer sent, Encode(request));
  MOED_ASSIGN_OR_RETURN(grpc::ByteBuffer received, Call(FindMethod(request)->path, sent, terms));
  return Decode(received, response);
}

absl::Status Endpoint::CheckHealth(const Terms& terms) {
  // These wrappers have the same wire format as grpc.health.v1's messages. Generating those here
  // would clash with a program that links its own copy.
  google::protobuf::StringValue service;
  google::protobuf::Int32Value serving;
  constexpr int kServing = 1;
  service.set_value("moed.v1.Moe");
  MOED_ASSIGN_OR_RETURN(const grpc::ByteBuffer sent, Encode(service));
  MOED_ASSIGN_OR_RETURN(grpc::ByteBuffer received, Call(kHealthPath, sent, terms));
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
  MOED_ASSIGN_OR_RETURN(std::shared_ptr<const Connection> used, Open(connection));
  if (used->channel->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_READY) {
    const absl::Time given_up = absl::Now() + options_.connect_timeout;
    absl::Status status = Connect(*used, terms);
    // gRPC 1.51 takes a mutex between connect() and reading its errno. A contended one can leave
    // ENOENT or EINTR there, which fails a connection to a server that is up. So an attempt that
    // has failed early is made once more.
    if (NeverArrived(status) && absl::Now() < given_up) {
      MOED_ASSIGN_OR_RETURN(used, Open(connection));
      status = Connect(*used, terms);
    }
    if (NeverArrived(status)) MarkDown();
    MOED_RETURN_IF_ERROR(status);
  }
  if (!used->authorization.empty()) context.AddMetadata("authorization", used->authorization);
  if (!terms.request_id.empty()) context.AddMetadata("x-request-id", terms.request_id);
  return used;
}

// A call's status does not say whether the call was sent. So no call starts before its channel has
// connected, and a failure here is known to have sent nothing.
absl::Status Endpoint::Connect(const Connection& used, const Terms& terms) {
  grpc::Channel& channel = *used.channel;
  for (const grpc_connectivity_state passing : {GRPC_CHANNEL_IDLE, GRPC_CHANNEL_CONNECTING}) {
    while (channel.GetState(/*try_to_connect=*/true) == passing) {
      if (terms.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
      if (absl::Now() >= terms.deadline) return TimedOut(terms, &used);
      const absl::Time until = std::min(terms.deadline, absl::Now() + kStopCheckInterval);
      if (channel.WaitForStateChange(passing, absl::ToChronoTime(until))) break;
    }
  }
  if (channel.GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_TRANSIENT_FAILURE) {
    return absl::OkStatus();
  }
  // Only a failed call reports the cause, so this makes one that has no effect.
  grpc::ClientContext context;
  const grpc::Slice empty;
  grpc::ByteBuffer ignored;
  const grpc::Status cause = Unary(used, context, kHealthPath, {&empty, 1}, ignored, terms);
  if (cause.ok()) return absl::OkStatus();
  silent_ = false;
  Discard(used);
  return Unreachable(*this, cause.error_message());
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
  if (!is_balanced()) {
    Discard(used);
    MarkDown();
  }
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

absl::StatusOr<std::shared_ptr<const Connection>> Endpoint::Open(int index) {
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

// The first probe is sent at once, because a timeout may only mean that the deadline was short.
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

// A server that has just resumed may count the timeout from before its pause, and end the check at
// once. So what is left of the time goes to a second one.
void Endpoint::Recheck() {
  const Terms terms = TermsWithin(kProbeInterval);
  for (int check = 0; check < 2 && down_ && absl::Now() < terms.deadline; ++check) {
    if (CheckHealth(terms).ok()) down_ = false;
  }
}

ClientOptions OptionsForMembersOf(const Endpoint& balanced) {
  ClientOptions options = balanced.options();
  const std::vector<HostAndPort> hosts = HostsOf(balanced.address());
  if (options.tls_server_name.empty() && !(options.tls_ca + options.tls_cert).empty() &&
      !hosts.empty()) {
    options.tls_server_name = hosts.front().host;
  }
  return options;
}

}  // namespace moed::transport
