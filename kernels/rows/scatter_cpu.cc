// Threads take ranges of tokens. A token is read once, a piece at a time, and each piece goes to
// all of the token's rows while it is in the cache.
#include <algorithm>
#include <vector>

#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/core/cpu/targets.h"
#include "moed/kernels/rows/destination_cpu.h"
#include "moed/kernels/rows/scatter_stages.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moed/kernels/rows/scatter_cpu.cc"
#include "hwy/foreach_target.h"
#include "moed/kernels/core/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {
namespace {

class Scatterer {
 public:
  Scatterer(const ScatterStage& stage, const Destination& destination)
      : stage_(stage),
        destination_(destination),
        writer_(stage.y, destination.row_bytes(), destination.filled_rows()),
        weighed_(stage.map.weigh_input ? destination.row_bytes() : 0) {
    targets_.reserve(stage.map.slots_per_token);
  }

  void Scatter(int64_t token) {
    destination_.FindTargets(token, targets_);
    if (targets_.empty()) return;
    if (stage_.x_scales != nullptr) CopyScales(token);
    if (stage_.y == nullptr) return;
    const auto* source = static_cast<const std::byte*>(stage_.x) + token * destination_.row_bytes();
    if (stage_.map.weigh_input) {
      for (const Target target : targets_) WeighRow(source, target);
    } else {
      CopyRows(source);
    }
  }

 private:
  static constexpr int64_t kPieceBytes = 2048;
  static constexpr int64_t kCachedPieceBytes = 16384;  // a long memcpy need not read its target

  void CopyScales(int64_t token) const {
    const uint32_t* words = stage_.x_scales + token * stage_.map.scale_words;
    for (const Target target : targets_) destination_.WriteScales(target.row, words);
  }

  void CopyRows(const std::byte* source) const {
    const int64_t piece = writer_.streaming() ? kPieceBytes : kCachedPieceBytes;
    for (int64_t begin = 0; begin < destination_.row_bytes(); begin += piece) {
      const int64_t end = std::min(begin + piece, destination_.row_bytes());
      if (writer_.streaming()) Prefetch(source, begin + piece, end - begin);
      for (const Target target : targets_) writer_.Write(target.row, source, begin, end);
    }
  }

  void WeighRow(const std::byte* source, Target target) const {
    const int64_t size = SizeOf(stage_.dtype);
    const Floats weight = Splat(stage_.map.weights[target.slot]);
    HWY_ALIGN float values[kPieceValues];
    for (int begin = 0; begin < stage_.width; begin += kPieceValues) {
      const int count = std::min(kPieceValues, stage_.width - begin);
      Prefetch(source, begin * size + kPieceBytes, count * size);
      Widen(stage_.dtype, source, begin, count, values);
      for (int i = 0; i < count; i += kLanes) {
        hn::Store(hn::Mul(hn::Load(kFloats, values + i), weight), kFloats, values + i);
      }
      Narrow(stage_.dtype, values, count, weighed_.data(), begin);
      writer_.Write(target.row, weighed_.data(), begin * size, (begin + count) * size);
    }
  }

  const ScatterStage& stage_;
  const Destination& destination_;
  RowWriter writer_;
  Scratch<std::byte> weighed_;
  std::vector<Target> targets_;
};

void ScatterTokens(const ScatterStage& stage, const Destination& destination, int begin, int end) {
  Scatterer scatterer(stage, destination);
  for (int token = begin; token < end; ++token) scatterer.Scatter(token);
}

}  // namespace
}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moed::internal {

HWY_EXPORT(ScatterTokens);

void RunOnCpu(const ScatterStage& stage, ThreadPool* threads) {
  const int64_t row_bytes = int64_t{stage.width} * SizeOf(stage.dtype);
  const Destination destination(stage.map, stage.y, row_bytes);
  destination.Fill(threads, row_bytes, [&](int begin, int end) {
    HWY_DYNAMIC_DISPATCH(ScatterTokens)(stage, destination, begin, end);
  });
}

void RunOnCpu(const InvertStage& stage, ThreadPool* /*threads*/) {
  const RowMap& map = stage.map;
  std::fill_n(stage.row_tokens, map.rows, -1);
  for (int slot = 0; slot < stage.slots(); ++slot) {
    const int row = map.Row(slot);
    if (row < 0) continue;
    if (stage.row_tokens[row] >= 0) Report(map.status, Fault::kPlanMismatch, row);
    stage.row_tokens[row] = slot / map.slots_per_token;
  }
}

}  // namespace moed::internal
#endif
