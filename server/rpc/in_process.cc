#include "moed/server/rpc/in_process.h"

#include <algorithm>
#include <utility>

#include "moed/kernels/core/status_macros.h"

namespace moed::server {

absl::StatusOr<std::unique_ptr<InProcessServer>> InProcessServer::Create(
    std::unique_ptr<Device> device, const Limits& limits, const ModelChoice& model) {
  auto server = std::make_unique<InProcessServer>();
  MOED_ASSIGN_OR_RETURN(server->model_, ServedModel::Open(model, *device, limits));
  const Residents residents = server->model_ ? server->model_->residents() : Residents();
  MOED_ASSIGN_OR_RETURN(server->runtime_, Runtime::Create(std::move(device), limits, residents,
                                                          [](const absl::Status&) {}));
  MOED_ASSIGN_OR_RETURN(server->handlers_,
                        Handlers::Create(*server->runtime_, server->model_.get()));
  if (server->model_ != nullptr) {
    const auto go_on = [](uint64_t, uint64_t) { return absl::OkStatus(); };
    MOED_RETURN_IF_ERROR(server->model_->Load(*server->runtime_, go_on));
  }
  return server;
}

absl::StatusOr<std::string> InProcessServer::Call(std::string_view method, std::string_view request,
                                                  size_t slice_bytes) {
  const auto& methods = handlers_->methods();
  const auto found = std::ranges::find(methods, method, &Handlers::Method::name);
  if (found == methods.end() || found->path.empty()) {
    return absl::UnimplementedError("method: moed.v1.Moe has no " + std::string(method));
  }
  Pieces pieces;
  while (!request.empty()) {
    pieces.push_back(request.substr(0, std::max<size_t>(slice_bytes, 1)));
    request.remove_prefix(pieces.back().size());
  }
  const auto never = [] { return false; };
  const auto nobody = []() -> absl::StatusOr<uid_t> {
    return absl::PermissionDeniedError("region: needs a connection");
  };
  const Answer answer = handlers_->Serve(found - methods.begin(), pieces, {never, nobody});
  if (!answer.status.ok() && !found->is_exchange) return answer.status;
  return answer.message.ToString();
}

}  // namespace moed::server
