#include "moed/bench/calls/workloads.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "moed/client/cpp/tensors.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::bench {
namespace {

constexpr int kHidden = 7168;
constexpr int kExperts = 256;
constexpr int kTopK = 8;
constexpr float kWeightSum = 2.5;

v1::Router DeepSeekRouter() {
  v1::Router router;
  router.set_top_k(kTopK);
  router.set_score(v1::SCORE_SIGMOID);
  router.set_groups(8);
  router.set_top_groups(4);
  router.set_renormalize(true);
  router.set_scale(kWeightSum);
  return router;
}

std::vector<float> Uniform(size_t count, float most) {
  std::minstd_rand random(count);
  std::uniform_real_distribution<float> uniform(-most, most);
  std::vector<float> values(count);
  for (float& value : values) value = uniform(random);
  return values;
}

absl::Status CheckNear(float got, float want) {
  if (std::abs(got - want) <= std::abs(want) / 128) return absl::OkStatus();
  return absl::DataLossError("the server's answer is wrong");
}

// A request with its options and its last answer.
template <typename Request>
struct Exchanged {
  Trip Size() const {
    Trip trip = {request.ByteSizeLong(), response.ByteSizeLong()};
    for (const auto& [name, bytes] : options.inputs) trip.sent += bytes.size();
    for (const auto& [name, bytes] : options.outputs) trip.received += bytes.size();
    return trip;
  }

  Request request;
  CallOptions options;
  ResponseTo<Request> response;
};

class Connected : public Workload {
 public:
  Connected(const Recipe& recipe, const Client& client)
      : recipe_(recipe), client_(client), stream_(client) {}

  size_t BytesMoved() const override {
    size_t bytes = 0;
    for (const Trip& trip : Trips()) bytes += trip.sent + trip.received;
    return bytes;
  }

 protected:
  const Recipe& recipe() const { return recipe_; }
  const Client& client() const { return client_; }
  Stream& stream() { return stream_; }

  absl::Status Call(auto& call) {
    return recipe_.rpc == Rpc::kUnary ? client_.Call(call.request, call.response, call.options)
                                      : stream_.Call(call.request, call.response, call.options);
  }

 private:
  const Recipe recipe_;
  const Client client_;
  Stream stream_;
};

class Pinging final : public Connected {
 public:
  using Connected::Connected;

  absl::Status Run() override { return stream().Ping(); }
  absl::Status CheckAnswer() override { return absl::OkStatus(); }  // Ping has checked its id
  std::vector<Trip> Trips() const override { return {Trip()}; }
};

class Routing final : public Connected {
 public:
  Routing(const Recipe& recipe, const Client& client) : Connected(recipe, client) {
    *route_.request.mutable_router() = DeepSeekRouter();
    *route_.request.mutable_bias() = F32Tensor({kExperts}, Uniform(kExperts, 0.02));
    *route_.request.mutable_logits() =
        F32Tensor({recipe.tokens, kExperts}, Uniform(size_t{kExperts} * recipe.tokens, 2));
  }

  absl::Status Run() override { return Call(route_); }

  absl::Status CheckAnswer() override {
    MOED_ASSIGN_OR_RETURN(const std::vector<float> weights, ToFloats(route_.response.weights()));
    return CheckNear(std::accumulate(weights.begin(), weights.end(), 0.0F),
                     kWeightSum * recipe().tokens);
  }

  std::vector<Trip> Trips() const override { return {route_.Size()}; }

 private:
  Exchanged<v1::RouteRequest> route_;
};

class Layer final : public Connected {
 public:
  Layer(const Recipe& recipe, const Client& client)
      : Connected(recipe, client),
        x_(size_t{kHidden} * recipe.tokens),
        logits_(Uniform(size_t{kExperts} * recipe.tokens, 2)),
        out_(x_.size()) {
    constexpr uint16_t kBf16Half = 0x3F00;
    for (size_t i = 0; i < x_.size(); ++i) x_[i] = kBf16Half + i % 251;
  }

  absl::Status Prepare() {
    const int tokens = recipe().tokens;
    v1::DispatchRequest& dispatch = dispatch_.request;
    v1::UnpermuteRequest& unpermute = unpermute_.request;
    *dispatch.mutable_router() = DeepSeekRouter();
    *dispatch.mutable_x() = EmptyTensor(v1::DTYPE_BF16, {tokens, kHidden});
    *dispatch.mutable_logits() = EmptyTensor(v1::DTYPE_F32, {tokens, kExperts});
    *unpermute.mutable_y() = EmptyTensor(v1::DTYPE_BF16, {tokens * kTopK, kHidden});
    *unpermute.mutable_slot_rows() = EmptyTensor(v1::DTYPE_I32, {tokens, kTopK});
    *unpermute.mutable_weights() = EmptyTensor(v1::DTYPE_F32, {tokens, kTopK});
    v1::Tensor offsets = EmptyTensor(v1::DTYPE_I32, {kExperts + 1});  // for the experts

    const std::vector<float> bias = Uniform(kExperts, 0.02);
    *dispatch.mutable_bias() = EmptyTensor(v1::DTYPE_F32, {kExperts});
    MOED_RETURN_IF_ERROR(Store(std::as_bytes(std::span(bias)), *dispatch.mutable_bias(), false));
    MOED_RETURN_IF_ERROR(PlaceInput("x", std::as_bytes(std::span(x_)), *dispatch.mutable_x()));
    MOED_RETURN_IF_ERROR(
        PlaceInput("logits", std::as_bytes(std::span(logits_)), *dispatch.mutable_logits()));
    MOED_RETURN_IF_ERROR(Chain("y", *unpermute.mutable_y()));
    MOED_RETURN_IF_ERROR(Chain("slot_rows", *unpermute.mutable_slot_rows()));
    MOED_RETURN_IF_ERROR(Chain("weights", *unpermute.mutable_weights()));
    MOED_RETURN_IF_ERROR(Chain("offsets", offsets));
    return PlaceResult();
  }

  absl::Status Run() override {
    if (recipe().rpc == Rpc::kPipelined) {
      MOED_RETURN_IF_ERROR(stream().Send(dispatch_.request));
      MOED_RETURN_IF_ERROR(stream().Send(unpermute_.request));
      MOED_RETURN_IF_ERROR(stream().Receive(dispatch_.response));
      return stream().Receive(unpermute_.response);
    }
    MOED_RETURN_IF_ERROR(Call(dispatch_));
    return recipe().work == Work::kLayer ? Call(unpermute_) : absl::OkStatus();
  }

  absl::Status CheckAnswer() override {
    if (recipe().work == Work::kDispatch) MOED_RETURN_IF_ERROR(Call(unpermute_));
    if (UsesBuffers()) MOED_RETURN_IF_ERROR(buffers_.back().Read(OutBytes()));
    const auto widen = [](uint32_t bf16) { return std::bit_cast<float>(bf16 << 16); };
    for (size_t i = 0; i < x_.size(); ++i) {
      MOED_RETURN_IF_ERROR(CheckNear(widen(out_[i]), kWeightSum * widen(x_[i])));
    }
    return absl::OkStatus();
  }

  std::vector<Trip> Trips() const override {
    if (recipe().work == Work::kDispatch) return {dispatch_.Size()};
    return {dispatch_.Size(), unpermute_.Size()};
  }

  size_t BytesMoved() const override { return Connected::BytesMoved() + shared_bytes_; }

 private:
  bool IsShared() const { return recipe().place == Place::kShared; }
  bool UsesBuffers() const { return IsShared() || recipe().place == Place::kBuffers; }
  std::span<std::byte> OutBytes() { return std::as_writable_bytes(std::span(out_)); }

  absl::StatusOr<v1::BufferSlice> AddBuffer(size_t size, bool shared) {
    MOED_ASSIGN_OR_RETURN(Buffer buffer,
                          shared ? client().CreateSharedBuffer(size) : client().CreateBuffer(size));
    if (shared) shared_bytes_ += size;
    return buffers_.emplace_back(std::move(buffer)).Slice();
  }

  absl::Status Store(std::span<const std::byte> bytes, v1::Tensor& tensor, bool shared) {
    MOED_ASSIGN_OR_RETURN(*tensor.mutable_buffer(), AddBuffer(bytes.size(), shared));
    if (!shared) return buffers_.back().Write(bytes);
    std::memcpy(buffers_.back().data(), bytes.data(), bytes.size());
    return absl::OkStatus();
  }

  absl::Status PlaceInput(const char* name, std::span<const std::byte> bytes, v1::Tensor& tensor) {
    if (UsesBuffers()) return Store(bytes, tensor, IsShared());
    dispatch_.options.inputs[name] = bytes;
    return absl::OkStatus();
  }

  // Makes an output of Dispatch the input `tensor`.
  absl::Status Chain(const std::string& name, v1::Tensor& tensor) {
    if (name == "y" && recipe().place == Place::kHostWithRows) {
      rows_.resize(ByteSize(tensor));
      unpermute_.options.inputs[name] = dispatch_.options.outputs[name] = rows_;
      return absl::OkStatus();
    }
    MOED_ASSIGN_OR_RETURN(*tensor.mutable_buffer(), AddBuffer(ByteSize(tensor), false));
    dispatch_.request.add_want(name);
    (*dispatch_.request.mutable_into())[name] = tensor.buffer();
    return absl::OkStatus();
  }

  absl::Status PlaceResult() {
    if (UsesBuffers()) {
      MOED_ASSIGN_OR_RETURN((*unpermute_.request.mutable_into())["x"],
                            AddBuffer(OutBytes().size(), IsShared()));
    } else {
      unpermute_.options.outputs["x"] = OutBytes();
    }
    return absl::OkStatus();
  }

  std::vector<uint16_t> x_;
  std::vector<float> logits_;
  std::vector<std::byte> rows_;
  std::vector<uint16_t> out_;
  std::vector<Buffer> buffers_;  // the result's is the last
  size_t shared_bytes_ = 0;
  Exchanged<v1::DispatchRequest> dispatch_;
  Exchanged<v1::UnpermuteRequest> unpermute_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Workload>> Workload::Make(const Recipe& recipe,
                                                         const std::string& address,
                                                         ClientOptions options) {
  options.always_inline = recipe.place == Place::kInline;
  const Client client(address, options);
  if (recipe.work == Work::kNothing) return std::make_unique<Pinging>(recipe, client);
  if (recipe.work == Work::kRoute) return std::make_unique<Routing>(recipe, client);
  auto layer = std::make_unique<Layer>(recipe, client);
  MOED_RETURN_IF_ERROR(layer->Prepare());
  return layer;
}

}  // namespace moed::bench
