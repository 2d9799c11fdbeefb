#include "moed/server/server.h"

#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/core/thread_pool.h"
#include "moed/server/loading.h"
#include "moed/server/runtime/devices/shared_memory.h"
#include "moed/server/runtime/runtime.h"
#include "moed/server/transport/address.h"
#include "moed/server/transport/grpc_setup.h"
#include "moed/server/transport/health.h"
#include "moed/server/transport/listener.h"
#include "moed/server/transport/memory_watch.h"
#include "moed/server/transport/service.h"

namespace moed::server {
namespace {

constexpr int kCpusForEachSpinningThread = 4;

bool IsBeyondLoopback(const std::string& address) {
  return !address.starts_with(kUnixScheme) && !IsLoopback(address);
}

class GrpcServer final : public Server {
 public:
  GrpcServer(ServerOptions options, Log log)
      : options_(std::move(options)), access_(options_.access), log_(std::move(log)) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    loader_.request_stop();
    health_.StopServing();
    listener_.reset();
    service_->Drain(options_.drain);
    server_->Shutdown(std::chrono::system_clock::now() + options_.drain);
    service_->Stop();
  }

  absl::Status Start(std::unique_ptr<Device> device) {
    MOED_RETURN_IF_ERROR(access_.Load());
    RemoveOrphanedBuffers();
    MOED_ASSIGN_OR_RETURN(model_, ServedModel::Open(options_.model, *device, options_.limits));
    MOED_ASSIGN_OR_RETURN(listener_, Listener::Bind(options_.listen));
    MOED_ASSIGN_OR_RETURN(runtime_, Runtime::Create(std::move(device), options_.limits,
                                                    model_ ? model_->residents() : Residents(),
                                                    std::bind_front(&GrpcServer::Fail, this)));
    MOED_ASSIGN_OR_RETURN(handlers_, Handlers::Create(*runtime_, model_.get()));
    if (!options_.metrics_listen.empty()) {
      MOED_ASSIGN_OR_RETURN(
          metrics_, Metrics::Start(options_.metrics_listen, *runtime_, model_.get(), *handlers_));
    }
    if (model_ == nullptr) health_.StartServing();
    MOED_RETURN_IF_ERROR(Listen());
    if (model_ != nullptr)
      loader_ = std::jthread([this](const std::stop_token& stop) { Load(stop); });
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return listener_->addresses(); }
  std::string metrics_address() const override { return metrics_ ? metrics_->address() : ""; }
  absl::Status Reload() override { return access_.Load(); }

 private:
  absl::Status Listen() {
    const Limits& limits = runtime_->limits();
    const std::unique_ptr<grpc::ServerBuilder> builder =
        NewServerBuilder(limits, ConnectionAge(options_));
    const auto quota = std::make_shared<grpc::ResourceQuota>();
    builder->SetResourceQuota(*quota);
    memory_watch_.emplace(limits.max_host_bytes, [quota](uint64_t bytes) { quota->Resize(bytes); });
    Connections& connections = connections_.emplace(limits.max_connections);
    const int spin_threads =
        options_.spin_threads.value_or(internal::UsableCpus() / kCpusForEachSpinningThread);
    service_ = Service::Create(
        {*runtime_, *handlers_, access_, connections, health_, log_, metrics_.get(), spin_threads},
        *builder);
    using Acceptor = grpc::experimental::ExternalConnectionAcceptor;
    const std::shared_ptr<Acceptor> acceptor =
        builder->experimental().AddExternalConnectionAcceptor(
            grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
            TcpCredentials(access_));
    server_ = builder->BuildAndStart();
    if (server_ == nullptr) return absl::InternalError("gRPC did not start");
    MOED_RETURN_IF_ERROR(service_->Start(*server_));
    const auto adopt_tcp = [acceptor](int listening_socket, int connection) {
      Acceptor::NewConnectionParameters parameters{.listener_fd = listening_socket,
                                                   .fd = connection};
      acceptor->HandleNewConnection(&parameters);
    };
    listener_->Start(connections, adopt_tcp, [this](int /*listening_socket*/, int connection) {
      grpc::AddInsecureChannelFromFd(server_.get(), connection);
    });
    return absl::OkStatus();
  }

  void Load(const std::stop_token& stop) {
    const absl::Status status = LoadWithProgress(*model_, *runtime_, log_, stop);
    if (status.ok()) {
      health_.StartServing();
    } else if (!stop.stop_requested()) {
      Fail(status);
    }
  }

  void Fail(const absl::Status& cause) {
    log_.Write(LogLevel::kError, absl::StrCat(cause.message()));
    health_.StopServing();
    if (options_.on_failure) options_.on_failure();
  }

  const ServerOptions options_;
  Access access_;
  const Log log_;
  std::unique_ptr<ServedModel> model_;
  std::unique_ptr<Runtime> runtime_;
  std::unique_ptr<Handlers> handlers_;
  std::unique_ptr<Metrics> metrics_;
  Health health_;
  std::optional<Connections> connections_;
  std::optional<MemoryWatch> memory_watch_;
  std::unique_ptr<Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Listener> listener_;
  std::jthread loader_;  // last, so that it ends before anything that it uses
};

}  // namespace

// A client asks DNS for new replicas only when a connection ends. Local clients have none to find.
std::chrono::seconds ConnectionAge(const ServerOptions& options) {
  return options.connection_age.value_or(
      std::chrono::minutes(std::ranges::any_of(options.listen, IsBeyondLoopback) ? 5 : 0));
}

absl::Status CheckAddresses(const ServerOptions& options) {
  for (const std::string& address : options.listen) {
    if (address.starts_with(kUnixScheme)) continue;
    if (!IsHostAndPort(address)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "--listen: ", address, " is neither HOST:PORT nor a socket's path, such as unix:PATH"));
    }
    MOED_RETURN_IF_ERROR(CheckMayListen(options.access, address));
  }
  if (options.metrics_listen.empty()) return absl::OkStatus();
  return CheckMayServeMetrics(options.access, options.metrics_listen);
}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options,
                                                      std::unique_ptr<Device> device,
                                                      const Log& log) {
  MOED_RETURN_IF_ERROR(CheckAddresses(options));
  auto server = std::make_unique<GrpcServer>(options, log);
  MOED_RETURN_IF_ERROR(server->Start(std::move(device)));
  return server;
}

}  // namespace moed::server
