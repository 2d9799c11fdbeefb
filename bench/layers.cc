#include "moed/bench/layers.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "moed/bench/seeded.h"
#include "moed/kernels/experts/expert_nodes.h"

namespace moed::bench {
namespace {

constexpr int64_t kRotatedWeightBytes = int64_t{4} << 30;
constexpr size_t kWeightPattern = 1 << 20;

ExpertMatrices DescribeStack(const LayerShape& shape, int64_t outputs, int64_t inputs) {
  const int64_t experts = shape.experts;
  ExpertMatrices stack;
  if (shape.format == DType::kI32) {
    const Shape groups = {experts, outputs, inputs / (shape.as_gptq ? 128 : 32)};
    stack = {{DType::kI32, {experts, outputs, inputs / 8}}, {shape.x_dtype, groups}};
    if (shape.as_gptq) {
      stack.zero_points = {DType::kU8, groups};
      stack.order = {DType::kI32, {experts, inputs == shape.hidden ? 2 : 1, inputs}};
    }
  } else if (shape.format == DType::kI8) {
    stack = {.values = {DType::kU8, {experts, outputs, inputs / 16, 8}},
             .scales = {DType::kF8E4M3, {experts, outputs, inputs / 16}},
             .row_scales = {DType::kF32, {experts, outputs}}};
  } else if (shape.format == DType::kU8) {
    stack = {{DType::kU8, {experts, outputs, inputs / 32, 16}},
             {DType::kU8, {experts, outputs, inputs / 32}}};
  } else if (shape.options.transposed) {
    stack.values = {shape.format, {experts, inputs, outputs}};
  } else {
    stack.values = {shape.format, {experts, outputs, inputs}};
  }
  if (shape.format == DType::kF8E4M3) {
    stack.scales = {DType::kF32, {experts, CeilDiv(outputs, 128), CeilDiv(inputs, 128)}};
  }
  if (shape.biased) stack.bias = {DType::kBF16, {experts, outputs}};
  return stack;
}

// Weights of about 0.02, as a trained model has.
void FillStack(Rig& rig, const ExpertMatrices& stack) {
  std::mt19937_64 random(kSeed);
  const auto fill = [&](const Tensor& tensor, const std::vector<std::byte>& pattern) {
    if (tensor) Repeat(rig, pattern, tensor.as<std::byte>(), tensor.bytes());
  };
  const std::vector<float> values = Bell(kWeightPattern, 0.02F, random);
  fill(stack.bias, Encode(values, DType::kBF16));
  if (!stack.scales) return fill(stack.values, Encode(values, stack.values.dtype));
  const bool fp8 = stack.values.dtype == DType::kF8E4M3;
  std::vector<std::byte> codes(kWeightPattern);
  for (std::byte& code : codes) code = static_cast<std::byte>(random() & (fp8 ? 0xFE : 0xFF));
  fill(stack.values, codes);
  if (stack.format() == WeightFormat::kMxfp4 || stack.format() == WeightFormat::kNvfp4) {
    fill(stack.scales, {std::byte{120}});  // 2^-7 in the one, and 256 in the other
  } else {
    fill(stack.scales, Encode(std::array{fp8 ? 2e-4F : 4e-3F}, stack.scales.dtype));
  }
  fill(stack.row_scales, Encode(std::array{3e-5F}, DType::kF32));
  fill(stack.zero_points, {std::byte{7}});
  if (!stack.order) return;
  std::vector<int32_t> order(stack.order.shape[2]);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(order));
  fill(stack.order, {bytes.begin(), bytes.end()});
}

// Device memory for the small tensors of one case.
class Holder {
 public:
  explicit Holder(Rig& rig) : rig_(rig) {}

  void Place(Tensor& tensor) {
    tensor.data = owned_.emplace_back(rig_.Allocate(tensor.bytes() + 1)).get();
  }

  Tensor Upload(const std::vector<float>& values, DType dtype, const Shape& shape) {
    Tensor tensor(dtype, shape);
    Place(tensor);
    rig_.Transfer(tensor.data, Encode(values, dtype).data(), tensor.bytes());
    return tensor;
  }

 private:
  Rig& rig_;
  std::vector<Memory> owned_;
};

size_t DistinctIds(Rig& rig, const Tensor& ids) {
  std::vector<int32_t> values(ids.shape.elements());
  rig.Transfer(values.data(), ids.data, ids.bytes());
  return std::set(values.begin(), values.end()).size();
}

}  // namespace

void LayerStopwatch::Load(const LayerShape& shape) {
  if (std::exchange(loaded_, &shape) == &shape) return;
  first_copy_ = {DescribeStack(shape, int64_t{2} * shape.inner, shape.hidden),
                 DescribeStack(shape, shape.hidden, shape.inner)};
  copy_bytes_ = 0;
  ExpertWeights::Visit(first_copy_, [&](auto, const Tensor& tensor, Role) {
    copy_bytes_ += RoundUp(tensor.bytes(), 256);
  });
  copies_ = static_cast<int>(CeilDiv(kRotatedWeightBytes, copy_bytes_));
  memory_.reset();
  memory_ = rig_.AllocateWeights(copies_ * copy_bytes_);
  std::byte* next = memory_.get();
  ExpertWeights::Visit(first_copy_, [&](auto, Tensor& tensor, Role) {
    tensor.data = std::exchange(next, next + RoundUp(tensor.bytes(), 256));
  });
  if (rig_.context().device == DeviceKind::kCpu) {
    for (int copy = 0; copy < copies_; ++copy) internal::SpreadOverNodes(Copy(copy));
  }
  FillStack(rig_, first_copy_.gate_up);
  FillStack(rig_, first_copy_.down);
  for (int copy = 1; copy < copies_; ++copy) {
    rig_.Transfer(memory_.get() + copy * copy_bytes_, memory_.get(), copy_bytes_);
  }
  MeasureRates();
}

ExpertWeights LayerStopwatch::Copy(int index) const {
  ExpertWeights copy = first_copy_;
  ExpertWeights::Visit(copy, [&](auto, Tensor& tensor, Role) {
    if (tensor) tensor.data = tensor.as<std::byte>() + index % copies_ * copy_bytes_;
  });
  return copy;
}

void LayerStopwatch::MeasureRates() {
  const auto read = [&](int) { rig_.LaunchRead(memory_.get(), kRotatedWeightBytes); };
  bytes_per_second_ = kRotatedWeightBytes / rig_.SecondsPerLaunch(1, read);
  double operations = 0;
  const double seconds =
      rig_.SecondsPerLaunch(2, [&](int) { operations = rig_.LaunchArithmetic(); });
  operations_per_second_ = operations / seconds;
}

Timing LayerStopwatch::Time(const LayerShape& shape, bool skewed, int tokens) {
  Load(shape);
  const int64_t slots = int64_t{tokens} * shape.router.top_k;
  const int64_t expert_bytes = copy_bytes_ / shape.experts;
  const int64_t most_bytes = std::min<int64_t>(slots, shape.experts) * expert_bytes;
  const int launches =
      tokens > 128 ? 2 : std::clamp<int>(2 * kRotatedWeightBytes / most_bytes, 2, 200);

  Holder holder(rig_);
  std::mt19937_64 random(kSeed);
  const auto seeded = [&](DType dtype, const Shape& size, double deviation) {
    return holder.Upload(Bell(size.elements(), static_cast<float>(deviation), random), dtype, size);
  };
  const Forward::Options options{.layer = {.router = shape.router, .experts = shape.options}};
  Forward::Inputs inputs;
  inputs.layer.gate =
      seeded(shape.x_dtype, {shape.experts, shape.hidden}, 1 / std::sqrt(shape.hidden));
  if (skewed) {
    inputs.layer.gate_bias =
        holder.Upload(SkewLifts(shape.experts, random), DType::kF32, {shape.experts});
  }
  const Tensor batches = seeded(shape.x_dtype, {launches, tokens, shape.hidden}, 1);
  const auto select = [&](int launch) {
    inputs.x = {batches.as<std::byte>() + launch * (batches.bytes() / launches),
                shape.x_dtype,
                {tokens, shape.hidden}};
    inputs.layer.experts = Copy(launch);
  };
  select(0);
  Forward::Outputs outputs = OrThrow(Forward::Describe(options, inputs));
  Forward::Outputs::Visit(outputs, [&](auto, Tensor& tensor, Role) { holder.Place(tensor); });
  Context context = rig_.context();
  context.workspace_bytes = OrThrow(WorkspaceBytes<Forward>(options, inputs, outputs));
  Tensor workspace(DType::kU8, {static_cast<int64_t>(context.workspace_bytes)});
  holder.Place(workspace);
  context.workspace = workspace.data;

  int64_t bytes = 0;
  for (int launch = 0; launch < launches; ++launch) {
    select(launch);
    OrThrow(Run<Forward>(options, inputs, {.ids = outputs.ids}, context));
    bytes += static_cast<int64_t>(DistinctIds(rig_, outputs.ids)) * expert_bytes / launches;
  }
  const double seconds = rig_.SecondsPerLaunch(launches, [&](int launch) {
    select(launch);
    OrThrow(Run<Forward>(options, inputs, outputs, context));
  });
  const double operations = 6.0 * static_cast<double>(slots) * shape.hidden * shape.inner;
  const double floor =
      std::max(static_cast<double>(bytes) / bytes_per_second_, operations / operations_per_second_);
  return {seconds, floor, bytes};
}

}  // namespace moed::bench
