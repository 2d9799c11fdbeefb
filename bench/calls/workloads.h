// DeepSeek-V3's calls, with their tensors in each of the places that they can be.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "moed/bench/calls/echo.h"
#include "moed/client/cpp/client.h"

namespace moed::bench {

enum class Work : uint8_t {
  kNothing,
  kRoute,
  kDispatch,
  kLayer,  // Dispatch and Unpermute, as if the experts returned their rows unchanged
  // These two are Walker's, and have the shapes of the server's model.
  kForward,
  kWalk,  // the same calls, timed as tokens that pass all the layers
};

// Where `x`, the logits and the result are kept. Except in the last case, the permuted rows stay on
// the server.
enum class Place : uint8_t {
  kInline,
  kBuffers,
  kShared,
  kHost,  // in ordinary memory, from which the client chooses the transport
  kHostWithRows,
};

struct Recipe {
  Work work = Work::kNothing;
  Rpc rpc = Rpc::kStream;
  Place place = Place::kInline;
  int tokens = 0;
};

class Workload {
 public:
  // Each workload opens its own connections.
  static absl::StatusOr<std::unique_ptr<Workload>> Make(const Recipe& recipe,
                                                        const std::string& address,
                                                        ClientOptions options);
  virtual ~Workload() = default;

  virtual absl::Status Run() = 0;

  // These three are about the last Run.

  virtual absl::Status CheckAnswer() = 0;
  // The messages' sizes, as if every tensor outside a buffer had been sent inline.
  virtual std::vector<Trip> Trips() const = 0;
  // All that passed between the two processes, shared memory included.
  virtual size_t BytesMoved() const = 0;
};

}  // namespace moed::bench
