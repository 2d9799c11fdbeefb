#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace moed {

// The last three are block formats: each short block of a row has a scale of one byte.
enum class Format : uint8_t {
  kFp8E4M3,
  kFp8E5M2,
  kInt8,
  kMxfp8,  // E4M3, with an E8M0 scale for each 32
  kMxfp4,  // E2M1, likewise
  kNvfp4,  // E2M1, with an E4M3 scale for each 16, under a given scale for the tensor or the expert
};
constexpr auto NamesOf(Format /*kind*/) {
  return std::array{"fp8_e4m3", "fp8_e5m2", "int8", "mxfp8", "mxfp4", "nvfp4"};
}
constexpr bool IsBlockFormat(Format format) { return format >= Format::kMxfp8; }

enum class Scaling : uint8_t { kPerGroup, kPerRow, kStatic, kPerExpert };
constexpr auto NamesOf(Scaling /*kind*/) {
  return std::array{"per_group", "per_row", "static", "per_expert"};
}

// How computed scales are stored, for G groups in each of R rows. Padding is zero.
enum class ScaleLayout : uint8_t {
  kRowMajor,    // [R, G]: F32, or a block format's bytes
  kTransposed,  // F32 [G, R rounded up to 4]
  // I32 [G / 4 rounded up, R rounded up to 4]: four exponent bytes, the first group's lowest.
  // Needs power_of_two.
  kTransposedUe8m0,
  // For block formats. [R rounded up to 128, G rounded up to 4], in tiles of 128 rows and 4 columns
  // that go across and then down. In a tile, row r is at byte 16 * (r % 32) + 4 * (r / 32).
  kSwizzled,
};
constexpr auto NamesOf(ScaleLayout /*kind*/) {
  return std::array{"row_major", "transposed", "transposed_ue8m0", "swizzled"};
}
constexpr bool IsTransposed(ScaleLayout layout) {
  return layout == ScaleLayout::kTransposed || layout == ScaleLayout::kTransposedUe8m0;
}

// After kNone, those of ExpertActivation in their order. All but the last take g and u from the
// halves of a row, so the result is half as wide as x.
enum class Activation : uint8_t {
  kNone,
  kSiluMul,
  kSwigluOai,
  kCappedSilu,
  kGelu,
  kGeluTanh,
  kReluSquared,
};
constexpr auto NamesOf(Activation /*kind*/) {
  return std::array{"none", "silu_mul",  "swiglu_oai",  "capped_silu",
                    "gelu", "gelu_tanh", "relu_squared"};
}
constexpr bool IsGated(Activation activation) {
  return activation != Activation::kNone && activation != Activation::kReluSquared;
}

struct QuantizationOptions {
  static constexpr std::string_view kName = "Quantization";

  Format format = Format::kFp8E4M3;
  int hadamard = 0;  // 0, or a power of two from 16 to 512; follows the activation
  bool hadamard_in_f32 = false;
  Scaling scaling = Scaling::kPerGroup;
  int group_size = 128;          // a block format has its own
  float min_magnitude = 1e-10F;  // at least 1e-30, so that every scale is a normal number
  bool power_of_two = false;     // rounds up; without it, kMxfp8 and kMxfp4 round down
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
  Activation activation = Activation::kNone;
  // When not 0, each run of this many rows has transposed scales of its own, one run's after
  // another's: [R / rows_per_expert * G, rows_per_expert]. A multiple of 4 that divides R.
  int rows_per_expert = 0;
  // Of the activation, as in ExpertOptions.
  float limit = 0;
  float alpha = 1.702F;
  bool interleaved = false;

  static void Visit(auto& self, auto&& visit) {
    visit("format", self.format);
    visit("hadamard", self.hadamard);
    visit("hadamard_in_f32", self.hadamard_in_f32);
    visit("scaling", self.scaling);
    visit("group_size", self.group_size);
    visit("min_magnitude", self.min_magnitude);
    visit("power_of_two", self.power_of_two);
    visit("scale_layout", self.scale_layout);
    visit("activation", self.activation);
    visit("rows_per_expert", self.rows_per_expert);
    visit("limit", self.limit);
    visit("alpha", self.alpha);
    visit("interleaved", self.interleaved);
  }
  bool operator==(const QuantizationOptions&) const = default;
};

}  // namespace moed
