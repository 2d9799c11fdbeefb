#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "moed/server/rpc/handlers.h"
#include "moed/server/runtime/layers/served_model.h"
#include "moed/server/runtime/runtime.h"

namespace moed::server {

// All of a request's way but the socket, for fuzzers and tests. It allows no regions.
class InProcessServer {
 public:
  // Returns when the model, if there is one, has been loaded.
  static absl::StatusOr<std::unique_ptr<InProcessServer>> Create(std::unique_ptr<Device> device,
                                                                 const Limits& limits,
                                                                 const ModelChoice& model = {});

  // `method` is such as "Route" or "Exchange". The request is cut into slices, as gRPC cuts it.
  absl::StatusOr<std::string> Call(std::string_view method, std::string_view request,
                                   size_t slice_bytes = SIZE_MAX);

 private:
  std::unique_ptr<ServedModel> model_;
  std::unique_ptr<Runtime> runtime_;
  std::unique_ptr<Handlers> handlers_;
};

}  // namespace moed::server
