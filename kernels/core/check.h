// Checks for Describe. A message names the field, its value and what was expected.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/arrays.h"
#include "moed/kernels/core/limits.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/core/tensor.h"

namespace moed::internal {

template <class... Pieces>
absl::Status Invalid(std::string_view field, const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(std::string(field), ": ", pieces...));
}

inline std::string Name(DType dtype) { return std::string(NameOf(dtype)); }

// A set of dtypes, one bit each.
using DTypes = uint32_t;
constexpr DTypes Only(DType dtype) { return 1U << static_cast<int>(dtype); }
constexpr DTypes kFloats = Only(DType::kF32) | Only(DType::kBF16) | Only(DType::kF16);
constexpr DTypes kIndices = Only(DType::kI32) | Only(DType::kI64);
constexpr DTypes kAnyDType = (2U << kOpDTypes.size()) - 2;

// What one axis must be: within a range, or equal to a size that another field has.
struct Axis {
  const char* name;  // plural, such as "tokens"
  int64_t least;
  int64_t most;
  const char* source = nullptr;
};
constexpr Axis kTokenAxis{"tokens", 0, kMaxRows};
constexpr Axis kRowAxis{"rows", 0, kMaxRows};
constexpr Axis kWidthAxis{"columns", 1, kMaxWidth};
constexpr Axis kSlotAxis{"slots", 1, kMaxSlotsPerToken};
constexpr Axis kOneValue{"values", 1, 1};
constexpr Axis SameAs(const char* source, int64_t size, const char* name) {
  return {name, size, size, source};
}

absl::Status CheckRequired(std::string_view field, const Tensor& tensor, DTypes dtypes,
                           std::initializer_list<Axis> axes);
absl::Status CheckOptional(std::string_view field, const Tensor& tensor, DTypes dtypes,
                           std::initializer_list<Axis> axes);
// An optional tensor with a value for each slot of `slots`, which is [T, K].
absl::Status CheckPerSlot(std::string_view field, const Tensor& tensor, DTypes dtypes,
                          const char* source, const Shape& slots);
absl::Status CheckSlotCount(std::string_view field, int64_t tokens, int64_t slots_per_token);
absl::Status CheckRange(std::string_view field, int64_t value, int64_t least, int64_t most);
// Finite and at least `least`.
absl::Status CheckFinite(std::string_view field, float value, float least);

template <class Enum>
absl::Status CheckEnum(std::string_view field, Enum value, Enum last) {
  if (value <= last) return absl::OkStatus();
  return Invalid(field, static_cast<int>(value), " is not a known value");
}

inline IndexArray Indices(const Tensor& tensor) {
  return {tensor.as<const void>(), tensor.dtype == DType::kI64};
}
inline FloatArray Floats(const Tensor& tensor) { return {tensor.as<const void>(), tensor.dtype}; }

}  // namespace moed::internal
