#include "moed/server/transport/grpc_setup.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"

namespace moed::server {
namespace {

// For health and reflection, where each open stream takes one.
constexpr int kMaxSynchronousThreads = 4096;

void SetLimits(const Limits& limits, grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(static_cast<int>(
      std::min({limits.max_message_bytes, limits.max_host_bytes, Limits::kLargestMessage})));
  // Past its quota gRPC cancels calls at random, so it gets room beyond the requests that we hold.
  constexpr uint64_t kLeastQuota = 256 << 20;
  grpc::ResourceQuota quota;
  quota.Resize(std::max(2 * limits.max_host_bytes, kLeastQuota));
  quota.SetMaxThreads(kMaxSynchronousThreads);
  builder.SetResourceQuota(quota);
  // A connection keeps the rest of its last read buffer while it is open. Larger ones are no
  // faster, and with smaller ones more messages take two reads.
  constexpr int kReadBufferBytes = 64 << 10;
  builder.AddChannelArgument(GRPC_ARG_TCP_MIN_READ_CHUNK_SIZE, kReadBufferBytes);
  builder.AddChannelArgument(GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, kReadBufferBytes);
  // gRPC inflates a message before it checks its size, and tensors hardly compress.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
}

// Finds clients that have vanished or frozen in the middle of a call, and lets them do the same.
void SetKeepalive(const Limits& limits, grpc::ServerBuilder& builder) {
  constexpr int kPingMilliseconds = 60000;
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                             std::max(limits.send_timeout_seconds * 1000, kPingMilliseconds));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
}

// The libraries take plain functions, so this is global.
struct LibraryLog {
  void Write(const char* library, const std::string& text) {
    if (!rate.Allows()) return;  // a client can cause these
    log.Write(LogLevel::kWarning, text, {{"library", library}});
  }

  Log log;
  RateLimit rate{10};
};
LibraryLog* library_log = nullptr;

}  // namespace

void ChooseGrpcExperiments() {
  // With this experiment, 1.51 sets aside up to twice a connection's longest read. Later versions
  // complain of a name that they do not know.
  if (!grpc::Version().starts_with("1.51.")) return;
  constexpr char kVariable[] = "GRPC_EXPERIMENTS";
  const char* const given = std::getenv(kVariable);
  const std::string chosen = absl::StrCat("-tcp_read_chunks,", given == nullptr ? "" : given);
  setenv(kVariable, chosen.c_str(), /*overwrite=*/1);
}

std::unique_ptr<grpc::ServerBuilder> NewServerBuilder(const Limits& limits) {
  // Never undone: after a large message, shutting gRPC down waits up to 10 s for an idle poller.
  grpc_init();
  // Or the linker would drop the reflection library.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  auto builder = std::make_unique<grpc::ServerBuilder>();
  builder->AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // or two servers share a port
  SetLimits(limits, *builder);
  SetKeepalive(limits, *builder);
  return builder;
}

std::shared_ptr<grpc::ServerCredentials> TcpCredentials(const Access& access) {
  const std::optional<TlsIdentity>& tls = access.tls();
  if (!tls.has_value()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls->client_roots.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls->client_roots;
  options.pem_key_cert_pairs.push_back({tls->key, tls->chain});
  return grpc::SslServerCredentials(options);
}

void AdoptLibraryLogs(const Log& log) {
  library_log = new LibraryLog{log};  // never freed, since gRPC's threads outlive main
  gpr_set_log_function([](gpr_log_func_args* line) { library_log->Write("grpc", line->message); });
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel, const char*, int, const std::string& text) {
        library_log->Write("protobuf", text);
      });
}

}  // namespace moed::server
