// The one table of dtypes, which the checks, the file readers, the API and Python all use.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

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
  kF8E8M0,    // 2^(byte - 127), and NaN for 255
  kF4E2M1x2,  // a byte of two values, the first in the low nibble
};

// What a dtype's bits mean. The numbers are those of DLPack's type codes.
enum class Encoding : uint8_t {
  kSigned = 0,
  kUnsigned = 1,
  kIeee = 2,
  kBfloat = 4,
  kComplex = 5,
  kBool = 6,
  kE4M3 = 10,
  kE5M2 = 12,
  kE8M0 = 14,
  kE2M3 = 15,
  kE3M2 = 16,
  kE2M1 = 17,
};

struct DTypeInfo {
  DType dtype;            // kNone for one that a file may hold, but no op takes
  std::string_view name;  // in safetensors, and after DTYPE_ in the API
  const char* python_name;
  Encoding encoding;
  int bits;
  int lanes = 1;  // the values in one element, each of `bits`
};

// The first rows are in the order of DType, which is also that of the API's numbers.
inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {DType::kNone, "no dtype", "none", Encoding::kUnsigned, 0},
    {DType::kF32, "F32", "float32", Encoding::kIeee, 32},
    {DType::kBF16, "BF16", "bfloat16", Encoding::kBfloat, 16},
    {DType::kF16, "F16", "float16", Encoding::kIeee, 16},
    {DType::kI32, "I32", "int32", Encoding::kSigned, 32},
    {DType::kI64, "I64", "int64", Encoding::kSigned, 64},
    {DType::kBool, "BOOL", "bool", Encoding::kBool, 8},
    {DType::kF8E4M3, "F8_E4M3", "float8_e4m3fn", Encoding::kE4M3, 8},
    {DType::kF8E5M2, "F8_E5M2", "float8_e5m2", Encoding::kE5M2, 8},
    {DType::kI8, "I8", "int8", Encoding::kSigned, 8},
    {DType::kU8, "U8", "uint8", Encoding::kUnsigned, 8},
    {DType::kI16, "I16", "int16", Encoding::kSigned, 16},
    {DType::kF64, "F64", "float64", Encoding::kIeee, 64},
    {DType::kF8E8M0, "F8_E8M0", "float8_e8m0fnu", Encoding::kE8M0, 8},
    {DType::kF4E2M1x2, "F4_E2M1_X2", "float4_e2m1fn_x2", Encoding::kE2M1, 4, 2},
    {DType::kNone, "U16", "uint16", Encoding::kUnsigned, 16},
    {DType::kNone, "U32", "uint32", Encoding::kUnsigned, 32},
    {DType::kNone, "U64", "uint64", Encoding::kUnsigned, 64},
    {DType::kNone, "C64", "complex64", Encoding::kComplex, 64},
    {DType::kNone, "F6_E2M3", "float6_e2m3fn", Encoding::kE2M3, 6},
    {DType::kNone, "F6_E3M2", "float6_e3m2fn", Encoding::kE3M2, 6},
    // The bytes of kF4E2M1x2 as safetensors has them: its shapes count values, not pairs.
    {DType::kNone, "F4", "float4_e2m1fn", Encoding::kE2M1, 4},
});

// The rows of the dtypes that ops take.
inline constexpr std::span<const DTypeInfo> kOpDTypes(kDTypes.begin() + 1, [] {
  size_t count = 0;
  while (kDTypes[count + 1].dtype != DType::kNone) ++count;
  return count;
}());

// A value that is not one of DType's gets the row of kNone.
constexpr const DTypeInfo& InfoOf(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return kDTypes[index <= kOpDTypes.size() ? index : 0];
}

// Null for a name that is not in the table.
constexpr const DTypeInfo* FindDType(std::string_view name) {
  for (const DTypeInfo& info : std::span(kDTypes).subspan(1)) {
    if (info.name == name) return &info;
  }
  return nullptr;
}

// kNone for a name that no op takes.
constexpr DType DTypeNamed(std::string_view name) {
  const DTypeInfo* info = FindDType(name);
  return info == nullptr ? DType::kNone : info->dtype;
}

constexpr int SizeOf(DType dtype) { return InfoOf(dtype).bits * InfoOf(dtype).lanes / 8; }

constexpr std::string_view NameOf(DType dtype) {
  return InfoOf(dtype).dtype == dtype ? InfoOf(dtype).name : "an unknown dtype";
}

// Whether an element is one float.
constexpr bool IsFloating(DType dtype) {
  const Encoding encoding = InfoOf(dtype).encoding;
  return encoding != Encoding::kSigned && encoding != Encoding::kUnsigned &&
         encoding != Encoding::kBool && InfoOf(dtype).lanes == 1;
}

}  // namespace moed
