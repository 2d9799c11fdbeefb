#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace moed {

enum class Format : uint8_t { kFp8E4M3, kFp8E5M2, kInt8 };
constexpr auto NamesOf(Format /*kind*/) { return std::array{"fp8_e4m3", "fp8_e5m2", "int8"}; }

enum class Scaling : uint8_t { kPerGroup, kPerRow, kStatic, kPerExpert };
constexpr auto NamesOf(Scaling /*kind*/) {
  return std::array{"per_group", "per_row", "static", "per_expert"};
}

// How computed scales are stored, for G groups in each of R rows. Padding is zero.
enum class ScaleLayout : uint8_t {
  kRowMajor,    // F32 [R, G]
  kTransposed,  // F32 [G, R rounded up to 4]
  // I32 [G / 4 rounded up, R rounded up to 4]: four exponent bytes, the first group's lowest.
  // Needs power_of_two.
  kTransposedUe8m0,
};
constexpr auto NamesOf(ScaleLayout /*kind*/) {
  return std::array{"row_major", "transposed", "transposed_ue8m0"};
}

enum class Activation : uint8_t {
  kNone,
  kSiluMul,  // SiLU(first half) * second half, so the result is half as wide as x
};
constexpr auto NamesOf(Activation /*kind*/) { return std::array{"none", "silu_mul"}; }

struct QuantizationOptions {
  static constexpr std::string_view kName = "Quantization";

  Format format = Format::kFp8E4M3;
  int hadamard = 0;  // 0 or 32; follows the activation
  bool hadamard_in_f32 = false;
  Scaling scaling = Scaling::kPerGroup;
  int group_size = 128;
  float min_magnitude = 1e-10F;  // at least 1e-30, so that every scale is a normal number
  bool power_of_two = false;
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
  Activation activation = Activation::kNone;
  // When not 0, each run of this many rows has transposed scales of its own, one run's after
  // another's: [R / rows_per_expert * G, rows_per_expert]. A multiple of 4 that divides R.
  int rows_per_expert = 0;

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
  }
  bool operator==(const QuantizationOptions&) const = default;
};

}  // namespace moed
