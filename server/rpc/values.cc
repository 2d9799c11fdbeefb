#include "moed/server/rpc/values.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>

#include "moed/kernels/core/arrays.h"

namespace moed::server {
namespace {

// A binary floating-point format of at most 16 bits.
struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity;  // without, the top exponent holds numbers too, and one NaN

  int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  int sign() const { return 1 << (exponent_bits + mantissa_bits); }
  int nan() const { return sign() - 1; }
  int first_non_finite() const { return has_infinity ? sign() - (1 << mantissa_bits) : nan(); }

  std::optional<int> Encode(double value) const {
    if (std::isnan(value)) return nan();
    const int sign_bit = std::signbit(value) ? sign() : 0;
    if (std::isinf(value)) {
      return has_infinity ? std::optional(sign_bit | first_non_finite()) : std::nullopt;
    }
    const int exponent = value == 0 ? min_exponent() : std::max(std::ilogb(value), min_exponent());
    const double steps = std::nearbyint(std::ldexp(std::abs(value), mantissa_bits - exponent));
    // `steps` includes the leading one, which carries into the exponent field.
    const int code = ((exponent - min_exponent()) << mantissa_bits) + static_cast<int>(steps);
    return code < first_non_finite() ? std::optional(sign_bit | code) : std::nullopt;
  }

  double Decode(int bits) const {
    const int code = bits & nan();
    const double unit = (bits & sign()) != 0 ? -1 : 1;
    if (has_infinity && code == first_non_finite()) return unit * HUGE_VAL;
    if (code >= first_non_finite()) return std::numeric_limits<double>::quiet_NaN();
    const int octaves = std::max((code >> mantissa_bits) - 1, 0);
    return unit *
           std::ldexp(code - (octaves << mantissa_bits), min_exponent() + octaves - mantissa_bits);
  }
};

std::optional<SmallFloat> SmallFloatOf(DType dtype) {
  if (dtype == DType::kBF16) return SmallFloat{8, 7, true};
  if (dtype == DType::kF16) return SmallFloat{5, 10, true};
  if (dtype == DType::kF8E4M3) return SmallFloat{4, 3, false};
  if (dtype == DType::kF8E5M2) return SmallFloat{5, 2, true};
  return std::nullopt;
}

constexpr int kE8m0Nan = 255;
constexpr int kE8m0Bias = 127;

bool StoreE8m0(double value, char* to) {
  int exponent = 0;
  const bool is_power = std::frexp(value, &exponent) == 0.5 && std::abs(exponent - 1) <= kE8m0Bias;
  *to = static_cast<char>(is_power ? exponent - 1 + kE8m0Bias : kE8m0Nan);
  return is_power || std::isnan(value);
}

// Calls `use` with a value of the C++ type that holds `dtype`, which is not a SmallFloat.
auto WithNativeType(DType dtype, auto use) {
  if (dtype == DType::kF32) return use(float{});
  if (dtype == DType::kF64) return use(double{});
  if (dtype == DType::kI64) return use(int64_t{});
  if (dtype == DType::kI32) return use(int32_t{});
  if (dtype == DType::kI16) return use(int16_t{});
  if (dtype == DType::kI8) return use(int8_t{});
  return use(uint8_t{});
}

template <class T>
bool Holds(double value) {
  using Range = std::numeric_limits<T>;
  if constexpr (Range::is_integer) {
    return value == std::trunc(value) && value >= static_cast<double>(Range::min()) &&
           value < std::ldexp(1.0, Range::digits);
  } else {
    return !std::isfinite(value) || std::abs(value) <= Range::max();
  }
}

}  // namespace

bool StoreValue(double value, DType dtype, char* to) {
  if (const std::optional<SmallFloat> format = SmallFloatOf(dtype)) {
    const std::optional<int> bits = format->Encode(value);
    if (bits) std::memcpy(to, &*bits, SizeOf(dtype));
    return bits.has_value();
  }
  if (dtype == DType::kF8E8M0) return StoreE8m0(value, to);
  if (dtype == DType::kBool && value > 1) return false;
  return WithNativeType(dtype, [&]<class T>(T stored) {
    if (!Holds<T>(value)) return false;
    stored = static_cast<T>(value);
    std::memcpy(to, &stored, sizeof(stored));
    return true;
  });
}

double LoadValue(DType dtype, const char* from) {
  if (const std::optional<SmallFloat> format = SmallFloatOf(dtype)) {
    int bits = 0;
    std::memcpy(&bits, from, SizeOf(dtype));
    return format->Decode(bits);
  }
  if (dtype == DType::kF8E8M0) return internal::E8m0ToFloat(*from);
  return WithNativeType(dtype, [&](auto stored) {
    std::memcpy(&stored, from, sizeof(stored));
    return static_cast<double>(stored);
  });
}

}  // namespace moed::server
