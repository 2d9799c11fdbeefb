#include "moed/bench/batch.h"

#include <cmath>
#include <random>

namespace moed::bench {
namespace {

constexpr uint32_t kSeed = 1;

// Near enough to normal, and much quicker to draw.
std::vector<float> Bell(size_t count, float deviation, std::mt19937_64& random) {
  std::vector<float> values(count);
  for (float& value : values) {
    const uint64_t bits = random();
    uint64_t sum = 0;
    for (int shift = 0; shift < 64; shift += 16) sum += bits >> shift & 0xFFFF;
    value = (static_cast<float>(sum) / 65536 - 2) * std::sqrt(3.0F) * deviation;
  }
  return values;
}

// Popularity falls as a power of a random rank, so that a few experts get almost every token.
void Skew(std::vector<float>& logits, int experts, std::mt19937_64& random) {
  std::vector<float> lifts(experts);
  for (int rank = 0; rank < experts; ++rank) lifts[rank] = 4 - 2 * std::log(rank + 1.0F);
  std::shuffle(lifts.begin(), lifts.end(), random);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] += lifts[i % experts];
}

}  // namespace

std::byte* Arena::Reserve(size_t bytes) {
  if (bytes <= size_) return memory_.get();
  constexpr size_t kPatternValues = 1 << 20;
  size_ = RoundUp(bytes, 256 << 20);
  memory_.reset();
  memory_ = rig_.Allocate(size_);
  std::vector<uint16_t> pattern(kPatternValues);
  if (random_) {
    std::mt19937_64 random(kSeed);
    const std::vector<float> values = Bell(kPatternValues, 1, random);
    std::transform(values.begin(), values.end(), pattern.begin(),
                   [](float value) { return internal::BitCast<uint32_t>(value) >> 16; });
  }
  size_t filled = kPatternValues * sizeof(uint16_t);
  rig_.Transfer(memory_.get(), pattern.data(), filled);
  for (; filled < size_; filled *= 2) {
    rig_.Transfer(memory_.get() + filled, memory_.get(), std::min(filled, size_ - filled));
  }
  return memory_.get();
}

Batch::Batch(Rig& rig, const Case& spec) : rig_(rig) {
  const Model& model = *spec.model;
  std::mt19937_64 random(kSeed);
  std::vector<float> logits = Bell(static_cast<size_t>(spec.tokens) * model.experts, 1, random);
  if (spec.skewed) Skew(logits, model.experts, random);
  inputs.logits = Upload(logits.data(), DType::kF32, {spec.tokens, model.experts});
  if (model.biased)
    inputs.bias = Upload(Bell(model.experts, 0.005F, random).data(), DType::kF32, {model.experts});
  std::vector<float> scales = Bell(model.experts, 0.01F, random);
  for (float& scale : scales) scale += 0.06F;
  expert_scales = Upload(scales.data(), DType::kF32, {model.experts});

  options = {.router = model.router, .layout = LayoutOptions{.num_experts = model.experts}};
  routed = OrThrow(Route::Describe(options, inputs));
  OrThrow(KeepOutputs(routed));
  Route::Outputs::Visit(routed, [&](auto, Tensor& tensor, Role) { Place(tensor); });
  Tensor workspace(DType::kU8,
                   {static_cast<int64_t>(OrThrow(WorkspaceBytes<Route>(options, inputs, routed)))});
  Place(workspace);
  Context context = rig.context();
  context.workspace = workspace.data;
  context.workspace_bytes = workspace.bytes();
  OrThrow(Run<Route>(options, inputs, routed, context));
}

void Batch::Place(Tensor& tensor) {
  if (tensor) tensor.data = owned_.emplace_back(rig_.Allocate(tensor.bytes() + 1)).get();
}

Tensor Batch::Upload(const void* values, DType dtype, const Shape& shape) {
  Tensor tensor(dtype, shape);
  Place(tensor);
  rig_.Transfer(tensor.data, values, tensor.bytes());
  return tensor;
}

}  // namespace moed::bench
