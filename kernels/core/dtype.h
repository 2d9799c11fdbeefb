#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "moed/kernels/core/host_device.h"

namespace moed {

enum class DType : uint8_t {
  kNone,  // the tensor is absent
  kF32,
  kBF16,
  kF16,
  kI32,
  kI64,
  kBool,
  kF8E4M3,
  kF8E5M2,
  kI8,
  kU8,
  kI16,
  kF64,
};

MOED_HOST_DEVICE constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kNone:
      return 0;
    case DType::kI64:
    case DType::kF64:
      return 8;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kBF16:
    case DType::kF16:
    case DType::kI16:
      return 2;
    default:
      return 1;
  }
}

// The names that safetensors uses, in the order of DType.
inline constexpr std::array<std::string_view, 13> kDTypeNames = {
    "no dtype", "F32",     "BF16", "F16", "I32", "I64", "BOOL",
    "F8_E4M3",  "F8_E5M2", "I8",   "U8",  "I16", "F64"};

constexpr std::string_view NameOf(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return index < kDTypeNames.size() ? kDTypeNames[index] : "an unknown dtype";
}

// kNone for a name that moed does not know.
constexpr DType DTypeNamed(std::string_view name) {
  for (size_t index = 0; index < kDTypeNames.size(); ++index) {
    if (kDTypeNames[index] == name) return static_cast<DType>(index);
  }
  return DType::kNone;
}

}  // namespace moed
