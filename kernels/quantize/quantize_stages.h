#pragma once

#include "moed/kernels/core/expert_activation.h"
#include "moed/kernels/core/stage.h"
#include "moed/kernels/quantize/quantization_options.h"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

constexpr int kHadamardSize = 32;  // the one size that the CUDA kernel has
constexpr int kLeastHadamard = 16;
constexpr int kMostHadamard = 512;

// The part of QuantizationOptions that both devices take, with the group's size and the scaling
// worked out.
struct Recipe {
  Format format = Format::kFp8E4M3;
  int hadamard = 0;
  bool hadamard_in_f32 = false;
  Scaling scaling =
      Scaling::kPerGroup;  // for kNvfp4, where its given scale comes from, if anywhere
  int group_size = 0;      // the row's width for kPerRow
  float min_magnitude = 0;
  bool power_of_two = false;
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
  Activation activation = Activation::kNone;
  int rows_per_expert = 0;
};

MOED_HOST_DEVICE constexpr float LargestValue(Format format) {
  if (format == Format::kInt8) return 127;
  return format == Format::kFp8E4M3 ? 448 : 57344;
}

MOED_HOST_DEVICE constexpr bool ComputesScales(Scaling scaling) {
  return scaling == Scaling::kPerGroup || scaling == Scaling::kPerRow;
}

// The scale of a group whose largest finite magnitude is `magnitude`.
MOED_HOST_DEVICE float ScaleFor(float magnitude, const Recipe& options) {
  const float floored = magnitude > options.min_magnitude ? magnitude : options.min_magnitude;
  const float scale = floored / LargestValue(options.format);
  if (!options.power_of_two) return scale;
  return BitCast<float>((BitCast<uint32_t>(scale) + 0x7FFFFFU) & 0x7F800000U);
}

// Weighs (if the map says so), activates, rotates and quantizes each token into each of its rows.
// Any NaN is stored as 0x7F in FP8. Quantize itself uses a map without slot_rows. The activation
// is none or kSiluMul, and the Hadamard size 0 or kHadamardSize.
struct QuantizeStage {
  RowMap map;
  Recipe options;
  const void* x = nullptr;
  DType dtype = DType::kNone;
  int width = 0;   // the values in a row of y; x is twice as wide with a gated activation
  int groups = 0;  // computed scales in a row; UE8M0 bytes past the last are zero
  FloatArray given_scales;
  int num_given_scales = 0;
  Choices experts;  // for kPerExpert
  uint8_t* y = nullptr;
  uint32_t* magnitudes = nullptr;  // scratch [Sources(), groups], when NeedsMagnitudes()

  // The given scale of `slot`, or 0 when its row is to be zero: its expert is out of range, or its
  // scale is a kBadScale.
  MOED_HOST_DEVICE float GivenScale(int slot) const {
    const int at = options.scaling == Scaling::kStatic ? 0 : experts.Expert(slot, num_given_scales);
    if (at < 0) return 0;
    const float scale = given_scales[at];
    if (scale > 0 && scale <= 0x1.fffffep127F) return scale;
    Report(map.status, Fault::kBadScale, at);
    return 0;
  }

  // The rows that differ before they are scaled.
  int64_t Sources() const {
    return int64_t{map.tokens} * (map.weigh_input ? map.slots_per_token : 1);
  }

  // Whether a group is a power-of-two share of the values that a warp holds.
  bool GroupsFitLanes() const {
    const int size = options.group_size;
    return size >= 16 && size <= 512 && (size & (size - 1)) == 0;
  }

  // Whether the CUDA kernel finds magnitudes in a pass of its own, since a group is neither that
  // nor a row that one block can hold.
  bool NeedsMagnitudes() const {
    return ComputesScales(options.scaling) && !GroupsFitLanes() && !(groups == 1 && width <= 16384);
  }
};
void RunOnCpu(const QuantizeStage& stage, ThreadPool* threads);
void RunOnCuda(const QuantizeStage& stage, CudaQueue& queue);

// The same with any Hadamard size and any activation.
struct GeneralQuantizeStage : QuantizeStage {
  bool interleaved = false;
  float limit = 0;
  float alpha = 0;
};
void RunOnCpu(const GeneralQuantizeStage& stage, ThreadPool* threads);

// A stage's activation, in the form that the expert layer's code takes.
struct ActivationOf {
  MOED_HOST_DEVICE explicit ActivationOf(const GeneralQuantizeStage& stage)
      : activation(static_cast<ExpertActivation>(static_cast<int>(stage.options.activation) - 1)),
        limit(stage.limit),
        alpha(stage.alpha) {}

  ExpertActivation activation;
  float limit;
  float alpha;
};
static_assert(NamesOf(Activation{}).size() == NamesOf(ExpertActivation{}).size() + 1);

constexpr int kSwizzledRows = 128;
constexpr int kSwizzledColumns = 4;

// The same for a block format, whose scales are bytes. The map has no scales.
struct BlockQuantizeStage {
  GeneralQuantizeStage rows;
  uint8_t* scales = nullptr;

  MOED_HOST_DEVICE bool swizzled() const {
    return rows.options.scale_layout == ScaleLayout::kSwizzled;
  }
  MOED_HOST_DEVICE int ScaleColumns() const {
    return swizzled() ? RoundUp(rows.groups, kSwizzledColumns) : rows.groups;
  }
  MOED_HOST_DEVICE int64_t ScaleAt(int64_t row, int block) const {
    if (!swizzled()) return row * rows.groups + block;
    const int64_t within = row % kSwizzledRows;
    const int column = block % kSwizzledColumns;
    const int64_t tile = (row - within) * ScaleColumns() + int64_t{block - column} * kSwizzledRows;
    return tile + within % 32 * 16 + within / 32 * kSwizzledColumns + column;
  }

  // Stores a row's ScaleColumns() scales, or zeros for null.
  void WriteScales(int64_t row, const uint8_t* codes) const {
    if (scales == nullptr) return;
    uint8_t* to = scales + ScaleAt(row, 0);
    if (!swizzled()) {
      codes == nullptr ? memset(to, 0, rows.groups) : memcpy(to, codes, rows.groups);
      return;
    }
    for (int64_t block = 0, blocks = rows.groups; block < blocks; block += kSwizzledColumns) {
      uint32_t word = 0;
      if (codes != nullptr) memcpy(&word, codes + block, sizeof(word));
      memcpy(to + block * kSwizzledRows, &word, sizeof(word));
    }
  }
};
void RunOnCpu(const BlockQuantizeStage& stage, ThreadPool* threads);

}  // namespace moed::internal
