#include "moed/bench/batch.h"

#include "moed/bench/seeded.h"

namespace moed::bench {

std::byte* Arena::Reserve(size_t bytes) {
  if (bytes <= size_) return memory_.get();
  constexpr size_t kPatternValues = 1 << 20;
  size_ = RoundUp(bytes, 256 << 20);
  memory_.reset();
  memory_ = rig_.Allocate(size_);
  std::mt19937_64 random(kSeed);
  const std::vector<float> values = Bell(kPatternValues, random_ ? 1 : 0, random);
  Repeat(rig_, Encode(values, DType::kBF16), memory_.get(), size_);
  return memory_.get();
}

Batch::Batch(Rig& rig, const Case& spec) : rig_(rig) {
  const Model& model = *spec.model;
  std::mt19937_64 random(kSeed);
  std::vector<float> logits = Bell(static_cast<size_t>(spec.tokens) * model.experts, 1, random);
  if (spec.skewed) {
    const std::vector<float> lifts = SkewLifts(model.experts, random);
    for (size_t i = 0; i < logits.size(); ++i) logits[i] += lifts[i % model.experts];
  }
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
