// Read-only arrays whose element type is known only at run time, usable on both devices.
#pragma once

#include <cstdint>
#include <cstring>

#include "moed/kernels/core/dtype.h"
#include "moed/kernels/core/host_device.h"

namespace moed::internal {

template <class To, class From>
MOED_HOST_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

MOED_HOST_DEVICE float Bf16ToFloat(uint32_t bits) { return BitCast<float>(bits << 16); }

MOED_HOST_DEVICE float F16ToFloat(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t sign = static_cast<uint32_t>(bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7FFFU;
  if (rest > 0x7C00U) return BitCast<float>(0x7FFFFFFFU);  // the NaN that the GPU makes
  if (rest == 0x7C00U) return BitCast<float>(sign | 0x7F800000U);
  if (rest >= 0x0400U) return BitCast<float>(sign | ((rest << 13) + (112U << 23)));
  return BitCast<float>(sign | BitCast<uint32_t>(static_cast<float>(rest) * 0x1p-24F));
#endif
}

// 2^(code - 127), and NaN for 255. The least is a denormal.
MOED_HOST_DEVICE float E8m0ToFloat(uint8_t code) {
  if (code == 255) return BitCast<float>(0x7FC00000U);
  return BitCast<float>(code == 0 ? 1U << 22 : uint32_t{code} << 23);
}

// I32 or I64.
struct IndexArray {
  const void* data = nullptr;
  bool wide = false;

  MOED_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MOED_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// F32, BF16 or F16; or I32 for packed choices, whose low half is a BF16.
struct FloatArray {
  const void* data = nullptr;
  DType dtype = DType::kNone;

  MOED_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MOED_HOST_DEVICE float operator[](int64_t i) const {
    if (dtype == DType::kF32) return static_cast<const float*>(data)[i];
    const uint16_t bits = static_cast<const uint16_t*>(data)[dtype == DType::kI32 ? 2 * i : i];
    return dtype == DType::kF16 ? F16ToFloat(bits) : Bf16ToFloat(bits);
  }
};

// The expert that each slot names, in any of the forms that Plan takes.
struct Choices {
  enum class Form : uint8_t { kI32, kI64, kPacked, kMask };

  const void* data = nullptr;
  Form form = Form::kI32;
  int slots_per_token = 0;

  MOED_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // The expert of `slot` (token * K + k), or -1 when it is outside [0, experts).
  MOED_HOST_DEVICE int Expert(int slot, int experts) const {
    int64_t id = -1;
    if (form == Form::kI32) {
      id = static_cast<const int32_t*>(data)[slot];
    } else if (form == Form::kI64) {
      id = static_cast<const int64_t*>(data)[slot];
    } else if (form == Form::kPacked) {
      id = static_cast<const int32_t*>(data)[slot] >> 16;
    } else if (static_cast<const uint8_t*>(data)[slot] != 0) {
      id = slot % slots_per_token;
    }
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }
};

// An integer that sorts as `value` does. NaN sorts with -inf, and -0 with +0.
MOED_HOST_DEVICE int32_t OrderedKey(float value) {
  const auto lowest = BitCast<float>(0xFF800000U);
  const auto bits = BitCast<int32_t>(value > lowest ? value + 0.0F : lowest);
  return bits ^ ((bits >> 31) & 0x7FFFFFFF);
}

MOED_HOST_DEVICE float FromOrderedKey(int32_t key) {
  return BitCast<float>(key ^ ((key >> 31) & 0x7FFFFFFF));
}

}  // namespace moed::internal
