#include "moed/tests/reference/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

namespace moed::reference {
namespace {

struct SmallFloat {
  int fraction_bits;
  int least_exponent;  // of a normal number
  uint64_t sign;
  uint64_t largest;  // the code of the largest finite value
  bool has_infinity;
  bool saturates;
};

constexpr std::optional<SmallFloat> SmallFloatOf(DType dtype) {
  switch (dtype) {
    case DType::kBF16:
      return SmallFloat{7, -126, 0x8000, 0x7F7F, true, false};
    case DType::kF16:
      return SmallFloat{10, -14, 0x8000, 0x7BFF, true, false};
    case DType::kF8E4M3:
      return SmallFloat{3, -6, 0x80, 0x7E, false, true};
    case DType::kF8E5M2:
      return SmallFloat{2, -14, 0x80, 0x7B, true, true};
    default:
      return std::nullopt;
  }
}

double PowerOfTwo(int64_t exponent) { return std::bit_cast<double>((exponent + 1023) << 52); }

double Magnitude(const SmallFloat& format, uint64_t code) {
  if (code > format.largest) {
    return format.has_infinity && code == format.largest + 1 ? INFINITY : NAN;
  }
  // Subnormals have the steps of the first binade of normal numbers.
  const int64_t binade = std::max<int64_t>(code >> format.fraction_bits, 1) - 1;
  const int64_t steps = code - (binade << format.fraction_bits);
  return steps * PowerOfTwo(format.least_exponent + binade - format.fraction_bits);
}

uint64_t CodeOf(const SmallFloat& format, double magnitude) {
  const uint64_t overflow = format.saturates ? format.largest : format.largest + 1;
  if (std::isinf(magnitude)) return overflow;
  if (magnitude == 0) return 0;
  const int exponent = std::max(std::ilogb(magnitude), format.least_exponent);
  const uint64_t steps = std::llrint(magnitude * PowerOfTwo(format.fraction_bits - exponent));
  const uint64_t binade = exponent - format.least_exponent;
  return std::min((binade << format.fraction_bits) + steps, overflow);
}

}  // namespace

bool IsFloat(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF64 || SmallFloatOf(dtype).has_value();
}

double Decode(DType dtype, uint64_t bits) {
  if (const std::optional<SmallFloat> format = SmallFloatOf(dtype)) {
    const double magnitude = Magnitude(*format, bits & (format->sign - 1));
    return std::copysign(magnitude, (bits & format->sign) != 0 ? -1.0 : 1.0);
  }
  if (dtype == DType::kF32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (dtype == DType::kF64) return std::bit_cast<double>(bits);
  const auto byte = static_cast<uint8_t>(bits);
  if (dtype == DType::kF8E8M0) return byte == 255 ? NAN : PowerOfTwo(byte - 127);
  if (dtype == DType::kU8 || dtype == DType::kBool || dtype == DType::kF4E2M1x2) return byte;
  const int unused = 64 - 8 * SizeOf(dtype);
  return static_cast<double>(static_cast<int64_t>(bits << unused) >> unused);
}

uint64_t Encode(DType dtype, double value) {
  if (std::isnan(value)) return IsFloat(dtype) ? (uint64_t{1} << (8 * SizeOf(dtype) - 1)) - 1 : 0;
  if (const std::optional<SmallFloat> format = SmallFloatOf(dtype)) {
    return CodeOf(*format, std::abs(value)) | (std::signbit(value) ? format->sign : 0);
  }
  if (dtype == DType::kF32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == DType::kF64) return std::bit_cast<uint64_t>(value);
  return std::llrint(dtype == DType::kI8 ? std::clamp(value, -127.0, 127.0) : value);
}

}  // namespace moed::reference
