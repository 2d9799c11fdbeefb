#pragma once

#include <cstdint>

#include "moed/kernels/core/role.h"
#include "moed/kernels/core/tensor.h"

namespace moed {

constexpr int kFp8Block = 128;   // rows and columns that share a scale
constexpr int kMxfp4Block = 32;  // values of a row that share a scale
constexpr int kNvfp4Block = 16;  // the same
constexpr int kLeastInt4Group = 32;

enum class WeightFormat : uint8_t { kFloats, kFp8, kMxfp4, kNvfp4, kInt4 };

constexpr WeightFormat WeightFormatOf(DType values, DType scales) {
  if (values == DType::kF8E4M3) return WeightFormat::kFp8;
  if (values == DType::kI32) return WeightFormat::kInt4;
  if (values != DType::kU8) return WeightFormat::kFloats;
  return scales == DType::kF8E4M3 ? WeightFormat::kNvfp4 : WeightFormat::kMxfp4;
}

// One matrix of each of E experts, from `in` values to `out`. The dtypes name the format. Those of
// four bits have the lowest nibble first.
//
//   BF16, F16, F32   values [E, out, in], and no scales
//   block FP8        F8_E4M3 values [E, out, in]; F32 scales [E, ceil(out / 128), ceil(in / 128)].
//                    Where gate and up are halves, each half starts a block of its own
//   MXFP4            U8 values [E, out, in / 32, 16] of E2M1; U8 scales [E, out, in / 32], which
//                    stand for 2^(s - 127)
//   NVFP4            U8 values [E, out, in / 16, 8] of E2M1; F8_E4M3 scales [E, out, in / 16]
//   INT4             I32 values [E, out, in / 8], each less 8 or its zero point; scales [E, out,
//                    groups] of any float dtype, for equal groups of a multiple of 32 inputs
struct ExpertMatrices {
  WeightFormat format() const { return WeightFormatOf(values.dtype, scales.dtype); }

  Tensor values;
  Tensor scales;
  // The rest is optional.
  Tensor bias;         // [E, out] of any float dtype
  Tensor row_scales;   // [E, out] F32, which multiply too
  Tensor zero_points;  // for INT4: U8, shaped as its scales
  // For INT4: [E, 2, in] I32 where gate and up are halves, and else [E, 1, in]. Column j of the
  // values multiplies input order[j].
  Tensor order;
};

struct ExpertWeights {
  ExpertMatrices gate_up;  // from H to 2 I, or to I for an activation without a gate
  ExpertMatrices down;     // from I to H

  static void Visit(auto& self, auto&& visit) {
    visit("gate_up", self.gate_up.values, Role::kResident);
    visit("gate_up_scales", self.gate_up.scales, Role::kResident);
    visit("gate_up_bias", self.gate_up.bias, Role::kResident);
    visit("gate_up_row_scales", self.gate_up.row_scales, Role::kResident);
    visit("gate_up_zero_points", self.gate_up.zero_points, Role::kResident);
    visit("gate_up_order", self.gate_up.order, Role::kResident);
    visit("down", self.down.values, Role::kResident);
    visit("down_scales", self.down.scales, Role::kResident);
    visit("down_bias", self.down.bias, Role::kResident);
    visit("down_row_scales", self.down.row_scales, Role::kResident);
    visit("down_zero_points", self.down.zero_points, Role::kResident);
    visit("down_order", self.down.order, Role::kResident);
  }
};

}  // namespace moed
