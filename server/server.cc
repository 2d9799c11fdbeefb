#include "moed/server/server.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/core/thread_pool.h"
#include "moed/server/loading.h"
#include "moed/server/runtime/runtime.h"
#include "moed/server/transport/address.h"
#include "moed/server/transport/grpc_setup.h"
#include "moed/server/transport/health.h"
#include "moed/server/transport/service.h"
#include "moed/server/transport/unix_listener.h"

namespace moed::server {
namespace {

constexpr int kCpusForEachSpinningThread = 4;

class GrpcServer final : public Server {
 public:
  GrpcServer(ServerOptions options, Access access, Log log)
      : options_(std::move(options)), access_(std::move(access)), log_(std::move(log)) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    loader_.request_stop();
    health_->StopServing();
    unix_listeners_.clear();
    service_->Drain(options_.drain);
    server_->Shutdown(std::chrono::system_clock::now() + options_.drain);
    service_->Stop();
  }

  absl::Status Start(std::unique_ptr<Device> device) {
    MOED_ASSIGN_OR_RETURN(model_, ServedModel::Open(options_.model, *device, options_.limits));
    MOED_RETURN_IF_ERROR(BindUnixSockets());
    MOED_ASSIGN_OR_RETURN(runtime_, Runtime::Create(std::move(device), options_.limits,
                                                    model_ ? model_->residents() : Residents(),
                                                    std::bind_front(&GrpcServer::Fail, this)));
    MOED_ASSIGN_OR_RETURN(handlers_, Handlers::Create(*runtime_, model_.get()));
    if (!options_.metrics_listen.empty()) {
      MOED_ASSIGN_OR_RETURN(
          metrics_, Metrics::Start(options_.metrics_listen, *runtime_, model_.get(), *handlers_));
    }
    if (model_ == nullptr) health_->StartServing();
    MOED_RETURN_IF_ERROR(Listen());
    for (const std::unique_ptr<UnixListener>& listener : unix_listeners_) {
      listener->Start(std::bind_front(grpc::AddInsecureChannelFromFd, server_.get()));
    }
    if (model_ != nullptr)
      loader_ = std::jthread([this](const std::stop_token& stop) { Load(stop); });
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }
  std::string metrics_address() const override { return metrics_ ? metrics_->address() : ""; }

 private:
  absl::Status BindUnixSockets() {
    if (addresses_.empty()) return absl::InvalidArgumentError("--listen: names no address");
    for (const std::string& address : addresses_) {
      if (address.starts_with(kUnixScheme)) {
        MOED_ASSIGN_OR_RETURN(std::unique_ptr<UnixListener> listener, UnixListener::Bind(address));
        unix_listeners_.push_back(std::move(listener));
      } else if (!IsHostAndPort(address)) {
        return absl::InvalidArgumentError(
            absl::StrCat("--listen: ", address, " is neither HOST:PORT nor unix:PATH"));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Listen() {
    const std::unique_ptr<grpc::ServerBuilder> builder = NewServerBuilder(runtime_->limits());
    const int spin_threads =
        options_.spin_threads.value_or(internal::UsableCpus() / kCpusForEachSpinningThread);
    service_ = Service::Create({*runtime_, *handlers_, access_, log_, metrics_.get(), spin_threads},
                               *builder);
    builder->RegisterService(&health_->methods());
    std::vector<int> ports(addresses_.size());
    for (size_t i = 0; i < ports.size(); ++i) {
      if (addresses_[i].starts_with(kUnixScheme)) continue;
      builder->AddListeningPort(addresses_[i], TcpCredentials(access_), &ports[i]);
    }
    server_ = builder->BuildAndStart();
    for (size_t i = 0; i < ports.size(); ++i) {
      if (addresses_[i].starts_with(kUnixScheme)) continue;
      if (ports[i] == 0) {
        return absl::FailedPreconditionError(absl::StrCat(
            "--listen: cannot bind ", addresses_[i], ", which is in use or not available here"));
      }
      addresses_[i] = BoundAddress(addresses_[i], ports[i]);
      const std::string warning = access_.WarningFor(addresses_[i]);
      if (!warning.empty()) log_.Write(LogLevel::kWarning, warning);
    }
    return server_ == nullptr ? absl::InternalError("gRPC did not start")
                              : service_->Start(*server_);
  }

  void Load(const std::stop_token& stop) {
    const absl::Status status = LoadWithProgress(*model_, *runtime_, log_, stop);
    if (status.ok()) {
      health_->StartServing();
    } else if (!stop.stop_requested()) {
      Fail(status);
    }
  }

  void Fail(const absl::Status& cause) {
    log_.Write(LogLevel::kError, absl::StrCat(cause.message()));
    health_->StopServing();
    if (options_.on_failure) options_.on_failure();
  }

  const ServerOptions options_;
  const Access access_;
  const Log log_;
  std::vector<std::string> addresses_ = options_.listen;
  std::unique_ptr<ServedModel> model_;
  std::unique_ptr<Runtime> runtime_;
  std::unique_ptr<Handlers> handlers_;
  std::unique_ptr<Metrics> metrics_;
  std::unique_ptr<Service> service_;
  const std::unique_ptr<Health> health_ = Health::Create();
  std::unique_ptr<grpc::Server> server_;
  std::vector<std::unique_ptr<UnixListener>> unix_listeners_;
  std::jthread loader_;  // last, so that it ends before anything that it uses
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options,
                                                      std::unique_ptr<Device> device,
                                                      const Log& log) {
  MOED_ASSIGN_OR_RETURN(Access access, Access::Load(options.access));
  auto server = std::make_unique<GrpcServer>(options, std::move(access), log);
  MOED_RETURN_IF_ERROR(server->Start(std::move(device)));
  return server;
}

}  // namespace moed::server
