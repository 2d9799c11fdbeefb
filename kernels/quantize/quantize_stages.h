#pragma once

#include "moed/kernels/core/expert_activation.h"
#include "moed/kernels/core/stage.h"
#include "moed/kernels/quantize/quantization_options.h"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

constexpr int kLeastHadamard = 16;
constexpr int kMostHadamard = 512;

MOED_HOST_DEVICE constexpr float LargestValue(Format format) {
  if (format == Format::kInt8) return 127;
  return format == Format::kFp8E4M3 ? 448 : 57344;
}

MOED_HOST_DEVICE constexpr bool ComputesScales(Scaling scaling) {
  return scaling == Scaling::kPerGroup || scaling == Scaling::kPerRow;
}

// The scale of a group whose largest finite magnitude is `magnitude`.
MOED_HOST_DEVICE float ScaleFor(float magnitude, const QuantizationOptions& options) {
  const float floored = magnitude > options.min_magnitude ? magnitude : options.min_magnitude;
  const float scale = floored / LargestValue(options.format);
  if (!options.power_of_two) return scale;
  return BitCast<float>((BitCast<uint32_t>(scale) + 0x7FFFFFU) & 0x7F800000U);
}

// Weighs (if the map says so), activates, rotates and quantizes each token into each of its rows.
// Any NaN is stored as 0x7F in FP8. Quantize itself uses a map without slot_rows.
struct QuantizeStage {
  RowMap map;
  // `group_size` is the one in effect. For kNvfp4, `scaling` says where its given scale comes from.
  QuantizationOptions options;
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

// A stage's activation, in the form that the expert layer's code takes.
struct ActivationOf {
  MOED_HOST_DEVICE explicit ActivationOf(const QuantizationOptions& options)
      : activation(static_cast<ExpertActivation>(static_cast<int>(options.activation) - 1)),
        limit(options.limit),
        alpha(options.alpha) {}

  ExpertActivation activation;
  float limit;
  float alpha;
};
static_assert(NamesOf(Activation{}).size() == NamesOf(ExpertActivation{}).size() + 1);

constexpr int kSwizzledRows = 128;
constexpr int kSwizzledColumns = 4;

// A block format's scales, a byte for each of a row's `blocks`.
struct BlockScales {
  BlockScales(uint8_t* data, int blocks, bool swizzled)
      : data(data),
        blocks(blocks),
        columns(swizzled ? RoundUp(blocks, kSwizzledColumns) : blocks),
        tile_bytes((swizzled ? kSwizzledRows : 1) * kSwizzledColumns),
        swizzled(swizzled) {}

  // A scale lies at the sum of these two.
  MOED_HOST_DEVICE uint64_t RowOffset(uint32_t row) const {
    const uint32_t within = swizzled ? row % kSwizzledRows : 0;
    return uint64_t{row - within} * columns + (within % 32 * 16 + within / 32 * kSwizzledColumns);
  }
  MOED_HOST_DEVICE uint32_t BlockOffset(uint32_t block) const {
    return block / kSwizzledColumns * tile_bytes + block % kSwizzledColumns;
  }

  // Stores a row's `columns` scales, or zeros for null.
  void Write(uint32_t row, const uint8_t* codes) const {
    if (data == nullptr) return;
    uint8_t* to = data + RowOffset(row);
    if (!swizzled) {
      codes == nullptr ? memset(to, 0, blocks) : memcpy(to, codes, blocks);
      return;
    }
    for (int64_t block = 0, end = blocks; block < end; block += kSwizzledColumns) {
      uint32_t word = 0;
      if (codes != nullptr) memcpy(&word, codes + block, sizeof(word));
      memcpy(to + block * kSwizzledRows, &word, sizeof(word));
    }
  }

  uint8_t* data;
  uint32_t blocks;
  uint32_t columns;
  uint32_t tile_bytes;  // from four blocks of a row to its next four
  bool swizzled;
};

// A QuantizeStage for a block format. The map has no scales.
struct BlockQuantizeStage {
  QuantizeStage rows;
  BlockScales scales;
};
void RunOnCpu(const BlockQuantizeStage& stage, ThreadPool* threads);
void RunOnCuda(const BlockQuantizeStage& stage, CudaQueue& queue);

}  // namespace moed::internal
