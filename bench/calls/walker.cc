#include "moed/bench/calls/walker.h"

#include <algorithm>
#include <random>

#include "moed/client/cpp/tensors.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::bench {

Walker::Walker(const Client& client, const v1::Model& model, int tokens, int seed)
    : stream_(client) {
  constexpr int kRequests = 13;  // a prime, so that a layer seldom gets the same tokens again
  for (const v1::Layer& layer : model.layers()) layers_.push_back(layer.index());
  std::mt19937 random(seed);
  next_ = random() % layers_.size();
  const int hidden = model.layers(0).hidden_size();
  std::normal_distribution<float> normal;
  std::vector<float> x(static_cast<size_t>(tokens) * hidden);
  requests_.resize(kRequests);
  for (v1::ForwardRequest& request : requests_) {
    std::ranges::generate(x, [&] { return normal(random); });
    *request.mutable_x() = Bf16Tensor({tokens, hidden}, x);
  }
}

absl::Status Walker::CallNextLayer(bool timed) {
  last_ = &requests_[next_ % requests_.size()];
  last_->set_layer(layers_[next_++ % layers_.size()]);
  last_->set_timed(timed);
  return stream_.Call(*last_, response_);
}

absl::Status Walker::CheckAnswer() {
  v1::ForwardResponse again;
  MOED_RETURN_IF_ERROR(stream_.Call(*last_, again));
  if (again.x().data() == response_.x().data()) return absl::OkStatus();
  return absl::DataLossError("the server gave two answers to one call");
}

std::vector<Trip> Walker::Trips() const {
  return {{last_->ByteSizeLong(), response_.ByteSizeLong()}};
}

size_t Walker::BytesMoved() const { return last_->ByteSizeLong() + response_.ByteSizeLong(); }

absl::StatusOr<double> Walker::DeviceMicroseconds(absl::Duration time) {
  Samples on_device;
  const Step step = [&] {
    MOED_RETURN_IF_ERROR(CallNextLayer(/*timed=*/true));
    on_device.microseconds.push_back(response_.timing().compute_us());
    return absl::OkStatus();
  };
  Samples whole_calls;
  MOED_RETURN_IF_ERROR(Measure({step}, /*rate=*/0, time, whole_calls));
  return on_device.Percentile(50);
}

}  // namespace moed::bench
