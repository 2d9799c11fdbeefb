#include "moed/server/transport/grpc_setup.h"

#include <grpc/grpc.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <utility>

#include "moed/common/grpc_versions.h"

namespace moed::server {
namespace {

void SetLimits(const Limits& limits, grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(static_cast<int>(
      std::min({limits.max_message_bytes, limits.max_host_bytes, Limits::kLargestMessage})));
  // A call whose client does not read keeps a thread, so one connection must not get them all.
  constexpr int kRefusedCalls = 256;
  builder.AddChannelArgument(
      GRPC_ARG_MAX_CONCURRENT_STREAMS,
      limits.lanes + limits.max_queue + limits.max_exchanges + kRefusedCalls);
  // An open connection holds on to its last read buffer, so the buffer should be small. Larger ones
  // measured no faster, and with smaller ones more messages take two reads.
  constexpr int kReadBufferBytes = 64 << 10;
  builder.AddChannelArgument(GRPC_ARG_TCP_MIN_READ_CHUNK_SIZE, kReadBufferBytes);
  builder.AddChannelArgument(GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, kReadBufferBytes);
  // gRPC inflates a message before it checks its size, and tensors hardly compress.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
}

// The server's pings find clients that have vanished or frozen during a call. Clients may ping the
// server for the same purpose.
void SetKeepalive(const Limits& limits, grpc::ServerBuilder& builder) {
  constexpr int kPingMilliseconds = 60000;
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                             std::max(limits.send_timeout_seconds * 1000, kPingMilliseconds));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 500);
}

// gRPC's C++ credentials take their certificates once, or watch files that they do not check.
class ReloadedTlsCredentials final : public grpc_versions::CoreCredentials {
 public:
  explicit ReloadedTlsCredentials(const Access& access)
      : CoreCredentials(Create(access, this)), access_(access) {}

 private:
  static grpc_server_credentials* Create(const Access& access, void* self) {
    const auto request = access.secrets()->tls.client_roots.empty()
                             ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                             : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
    return grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(request, Fetch, self));
  }

  // gRPC calls this before each handshake, under a lock of its own.
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* argument, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<ReloadedTlsCredentials*>(argument);
    std::shared_ptr<const Secrets> secrets = self.access_.secrets();
    if (secrets == self.in_use_) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    self.in_use_ = std::move(secrets);
    const TlsIdentity& tls = self.in_use_->tls;
    const grpc_ssl_pem_key_cert_pair pair{tls.key.c_str(), tls.chain.c_str()};
    // gRPC 1.51 asserts that there are roots, even where it asks clients for no certificate.
    const std::string& roots = tls.client_roots.empty() ? tls.chain : tls.client_roots;
    *config = grpc_ssl_server_certificate_config_create(roots.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const Access& access_;
  std::shared_ptr<const Secrets> in_use_;
};

// gRPC and protobuf take plain function pointers as log handlers, so this state is global.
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

std::unique_ptr<grpc::ServerBuilder> NewServerBuilder(const Limits& limits,
                                                      std::chrono::seconds connection_age) {
  // There is no matching grpc_shutdown, because after a large message it waits up to 10 s for an
  // idle poller.
  grpc_init();
  auto builder = std::make_unique<grpc::ServerBuilder>();
  // A connection of this age takes no new calls. The calls that it already has may run for any
  // time.
  if (connection_age.count() > 0) {
    builder->AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                                static_cast<int>(connection_age / std::chrono::milliseconds(1)));
  }
  SetLimits(limits, *builder);
  SetKeepalive(limits, *builder);
  return builder;
}

std::shared_ptr<grpc::ServerCredentials> TcpCredentials(const Access& access) {
  if (access.secrets()->tls.chain.empty()) return grpc::InsecureServerCredentials();
  return std::make_shared<ReloadedTlsCredentials>(access);
}

void AdoptLibraryLogs(const Log& log) {
  library_log = new LibraryLog{log};  // never freed, since gRPC's threads outlive main
  grpc_versions::RedirectLogs(
      [](const char* library, const std::string& text) { library_log->Write(library, text); });
}

}  // namespace moed::server
