// The values of one token as they are just before scaling: weighed, activated and rotated.
#if defined(MOED_SOURCE_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_SOURCE_CPU_INL_H_
#undef MOED_SOURCE_CPU_INL_H_
#else
#define MOED_SOURCE_CPU_INL_H_
#endif

#include "moed/kernels/core/cpu/activation-inl.h"
#include "moed/kernels/quantize/encode_cpu-inl.h"
#include "moed/kernels/quantize/hadamard_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

static_assert(kPieceValues % kMostHadamard == 0);

class Source {
 public:
  // With weigh_input they are those of `slot`.
  Source(const QuantizeStage& stage, int64_t token, int slot)
      : stage_(stage),
        unchanged_(stage.options.activation == Activation::kNone && !stage.map.weigh_input),
        halves_(IsGated(stage.options.activation) ? 2 : 1),
        first_(token * stage.width * halves_),
        weight_(stage.map.weigh_input ? stage.map.weights[slot] : 1) {}

  // Whether the values are x's own.
  bool plain() const { return unchanged_ && stage_.options.hadamard == 0; }

  // Gives x itself where it can, and otherwise fills `scratch`. `first` is a multiple of the
  // Hadamard size, if there is one.
  FloatArray Read(int first, int count, float* scratch) const {
    const bool can_overrun =
        first_ + first + count + kEncodeStep <= int64_t{stage_.map.tokens} * stage_.width;
    if (plain() && can_overrun) return {At(first), stage_.dtype};
    for (int i = 0; i < count; i += kPieceValues) {
      ReadPiece(first + i, std::min(kPieceValues, count - i), scratch + i);
    }
    return {scratch, DType::kF32};
  }

  Lookahead NextToken() const {
    const int64_t bytes_per_value = int64_t{SizeOf(stage_.dtype)} * halves_;
    return Lookahead{reinterpret_cast<uintptr_t>(At(0)), bytes_per_value}.After(stage_.width);
  }

 private:
  const void* At(int column) const {
    return static_cast<const std::byte*>(stage_.x) + (first_ + column) * SizeOf(stage_.dtype);
  }

  void ReadPiece(int first, int count, float* values) const {
    const int hadamard = stage_.options.hadamard;
    const DType rounding = stage_.options.hadamard_in_f32 ? DType::kF32 : stage_.dtype;
    if (hadamard != 0 && unchanged_ && rounding == stage_.dtype &&
        MOED_FOR_FLOAT_TYPE(rounding, TryRotateQuickly, At(first), count, hadamard, values)) {
      return;
    }
    if (stage_.options.interleaved) {
      LoadAndActivatePairs(first, count, values);
    } else {
      Load(first, count, values);
      if (stage_.options.activation != Activation::kNone) Activate(first, count, values);
    }
    if (hadamard != 0) Rotate(rounding, values, count, hadamard);
  }

  void Load(int first, int count, float* values) const {
    Widen(stage_.dtype, At(first), 0, count, values);
    if (stage_.map.weigh_input) Weigh(stage_.dtype, weight_, values, count);
  }

  // Without a gate, `values` are those of u.
  HWY_NOINLINE void Activate(int first, int count, float* values) const {
    const ActivationOf activation(stage_.options);
    HWY_ALIGN float second_half[kPieceValues];
    if (halves_ == 2) Load(stage_.width + first, count, second_half);
    const float* ups = halves_ == 2 ? second_half : values;
    for (int i = 0; i < count; i += kLanes) {
      const Floats gate = hn::LoadU(kFloats, values + i);
      hn::StoreU(ActivateLanes(activation, gate, hn::LoadU(kFloats, ups + i)), kFloats, values + i);
    }
  }

  HWY_NOINLINE void LoadAndActivatePairs(int first, int count, float* values) const {
    const ActivationOf activation(stage_.options);
    HWY_ALIGN float pairs[2 * kPieceValues];
    hn::Store(Splat(0), kFloats, pairs + 2 * RoundUp<int64_t>(count, kLanes) - kLanes);
    Load(2 * first, 2 * count, pairs);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Pair pair = LoadPair<DType::kF32>(pairs, 2 * i);
      hn::StoreU(ActivateLanes(activation, pair.even, pair.odd), kFloats, values + i);
    }
  }

  const QuantizeStage& stage_;
  bool unchanged_;  // up to the Hadamard transform
  int halves_;
  int64_t first_;
  float weight_;
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
