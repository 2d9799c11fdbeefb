// Brings a warp's 512 columns into registers, 16 consecutive ones to a lane, ready to be scaled.
#pragma once

#include "moed/kernels/quantize/hadamard.cuh"
#include "moed/kernels/quantize/quantize_stages.h"

namespace moed::internal {

constexpr int kWarpValues = kLaneValues * kWarpSize;

enum class Read : uint8_t {
  kPlain,
  kOnce,  // frees the line that a wave has fetched
};

__device__ __forceinline__ uint4 ReadVector(const uint4* address, Read read) {
  return read == Read::kOnce ? __ldcs(address) : *address;
}

template <class T>
struct RawValues {
  static constexpr int kVectors = kLaneValues / kPerVector<T>;

  // `columns` are left in the row from `run` on; any beyond read as zero. An unaligned run is
  // loaded a value to a lane and regrouped through `staging`, which is null for an aligned one.
  __device__ __forceinline__ void Load(const T* run, int columns, T* staging,
                                       Read read = Read::kPlain) {
    if (staging != nullptr) {
      T loaded[kLaneValues];
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) {
        const int column = i * kWarpSize + Lane();
        loaded[i] = column < columns ? run[column] : T(0.0F);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) staging[i * kWarpSize + Lane()] = loaded[i];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        vectors[i] = reinterpret_cast<const uint4*>(staging)[Lane() * kVectors + i];
      return;
    }
    const auto* own = reinterpret_cast<const uint4*>(run) + Lane() * kVectors;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] = Lane() * kLaneValues < columns ? ReadVector(own + i, read) : uint4{};
    }
  }

  __device__ __forceinline__ void ToFloats(LaneValues& values) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) Unpack<T>(vectors[i], values + i * kPerVector<T>);
  }

  __device__ __forceinline__ void Weigh(float weight) {
    LaneValues values;
    ToFloats(values);
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, weight);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = Pack<T>(values + i * kPerVector<T>);
  }

  uint4 vectors[kVectors];
};

template <class T>
__device__ __forceinline__ void Rotate(RawValues<T>& raw, const Recipe& options,
                                       LaneValues& values) {
  const bool in_f32 = sizeof(T) == 4 || options.hadamard_in_f32;
  if constexpr (sizeof(T) == 2) {
    if (options.hadamard != 0 && !in_f32) HadamardOfPairs<T>(raw.vectors);
  }
  raw.ToFloats(values);
  if (options.hadamard != 0 && in_f32) HadamardOfFloats<float>(values);
}

template <class T>
__device__ __forceinline__ void ActivateAndRotate(const RawValues<T>& gate, const RawValues<T>& up,
                                                  const Recipe& options, LaneValues& values) {
  LaneValues factors;
  gate.ToFloats(values);
  up.ToFloats(factors);
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    float silu;
    asm("div.full.f32 %0, %1, %2;" : "=f"(silu) : "f"(values[i]), "f"(1 + __expf(-values[i])));
    values[i] = __fmul_rn(silu, factors[i]);
  }
  if (options.hadamard == 0) return;
  options.hadamard_in_f32 ? HadamardOfFloats<float>(values) : HadamardOfFloats<T>(values);
}

}  // namespace moed::internal
