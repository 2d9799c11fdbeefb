#pragma once

#include <cstddef>
#include <vector>

#include "moed/bench/calls/workloads.h"
#include "moed/client/cpp/stream.h"

namespace moed::bench {

// A worker without attention: it sends its tokens through the server's layers in a circle, on one
// stream. Its `seed` gives it tokens of its own, and a layer of its own to start at.
class Walker final : public Workload {
 public:
  Walker(const Client& client, const v1::Model& model, int tokens, int seed);

  absl::Status Run() override { return CallNextLayer(/*timed=*/false); }
  // Repeats the last call, which may have run in a batch, and needs the same bits.
  absl::Status CheckAnswer() override;
  std::vector<Trip> Trips() const override;
  size_t BytesMoved() const override;

  // Walks on for a while, and gives the median time from a call's launch to its end on the device.
  absl::StatusOr<double> DeviceMicroseconds(absl::Duration time);

 private:
  absl::Status CallNextLayer(bool timed);

  Stream stream_;
  std::vector<int> layers_;
  std::vector<v1::ForwardRequest> requests_;  // with different tokens, which take other experts
  size_t next_;                               // counts calls, from the first layer on
  v1::ForwardRequest* last_ = nullptr;
  v1::ForwardResponse response_;
};

}  // namespace moed::bench
