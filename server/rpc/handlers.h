#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/server/rpc/answer.h"

namespace moed::server {

class Runtime;
class ServedModel;

// What each RPC does, from a request's bytes to a response's, without gRPC. Safe from any thread.
class Handlers {
 public:
  struct Method {
    std::string name;
    std::string path;  // empty for "Echo", the message on an exchange that has no op
    bool is_exchange = false;
  };

  // `model` may be null.
  static absl::StatusOr<std::unique_ptr<Handlers>> Create(Runtime& runtime,
                                                          const ServedModel* model);
  ~Handlers();

  // Those of moed.v1.Moe, and then Echo.
  const std::vector<Method>& methods() const { return methods_; }
  // One request of a method that has a path, or one message of an exchange.
  Answer Serve(size_t method, const Pieces& request, const Caller& caller);

 private:
  class Bindings;

  Handlers(Runtime& runtime, const ServedModel* model);

  const std::unique_ptr<Bindings> bindings_;
  std::vector<Method> methods_;
};

}  // namespace moed::server
