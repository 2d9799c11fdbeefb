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
    if (staging != nullptr) return LoadStaged(run, 1, columns, staging);
    const auto* own = reinterpret_cast<const uint4*>(run) + Lane() * kVectors;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] = Lane() * kLaneValues < columns ? ReadVector(own + i, read) : uint4{};
    }
  }

  // The columns lie `step` apart.
  __device__ __forceinline__ void LoadStaged(const T* run, int step, int columns, T* staging) {
    T loaded[kLaneValues];
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const int column = i * kWarpSize + Lane();
      loaded[i] = column < columns ? run[column * step] : T(0.0F);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) staging[i * kWarpSize + Lane()] = loaded[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      vectors[i] = reinterpret_cast<const uint4*>(staging)[Lane() * kVectors + i];
  }

  // Takes the even values of an aligned run that is twice as long, and gives `odd` the others.
  __device__ __forceinline__ void LoadPairs(const T* run, int columns, RawValues& odd) {
    const auto* own = reinterpret_cast<const uint4*>(run) + Lane() * 2 * kVectors;
    const bool inside = Lane() * kLaneValues < columns;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 low = inside ? own[2 * i] : uint4{};
      const uint4 high = inside ? own[2 * i + 1] : uint4{};
      const auto pick = [&](uint32_t bytes) {
        return uint4{__byte_perm(low.x, low.y, bytes), __byte_perm(low.z, low.w, bytes),
                     __byte_perm(high.x, high.y, bytes), __byte_perm(high.z, high.w, bytes)};
      };
      vectors[i] = sizeof(T) == 2 ? pick(0x5410) : uint4{low.x, low.z, high.x, high.z};
      odd.vectors[i] = sizeof(T) == 2 ? pick(0x7632) : uint4{low.y, low.w, high.y, high.w};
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

__device__ __forceinline__ void ActivateLane(const QuantizationOptions& options, LaneValues& values,
                                             LaneValues& ups) {
  ActivationOf given(options);
  if (given.limit > 0) {
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) ApplyLimit(given, values[i], ups[i]);
  }
  // Each case has a loop of its own, so that there is no branch for each value.
  const auto apply = [&](ExpertActivation activation) {
    given.activation = activation;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) values[i] = ActivateLimited(given, values[i], ups[i]);
  };
  switch (given.activation) {
    case ExpertActivation::kSilu:
      return apply(ExpertActivation::kSilu);
    case ExpertActivation::kSwigluOai:
      return apply(ExpertActivation::kSwigluOai);
    case ExpertActivation::kCappedSilu:
      return apply(ExpertActivation::kCappedSilu);
    case ExpertActivation::kGelu:
      return apply(ExpertActivation::kGelu);
    case ExpertActivation::kGeluTanh:
      return apply(ExpertActivation::kGeluTanh);
    default:
      return apply(ExpertActivation::kReluSquared);
  }
}

// A lane's share of a source. Load only starts to read, and Transform waits for the values.
template <class T>
class LaneSource {
 public:
  // The arguments are as in RawValues::Load.
  __device__ __forceinline__ void Load(const QuantizeStage& stage, const T* run, int columns,
                                       T* staging, Read read) {
    const QuantizationOptions& options = stage.options;
    if (!options.interleaved) {
      raw_.Load(run, columns, staging, read);
      if (options.activation == Activation::kNone) return;
      // Without a gate the values are read again, from the cache, which costs less than a branch.
      up_.Load(run + (IsGated(options.activation) ? stage.width : 0), columns, staging);
    } else if (staging == nullptr) {
      raw_.LoadPairs(run, columns, up_);
    } else {
      raw_.LoadStaged(run, 2, columns, staging);
      up_.LoadStaged(run + 1, 2, columns, staging);
    }
  }

  // Weighs, activates and rotates. With weigh_input the source is `slot`.
  __device__ __forceinline__ void Transform(const QuantizeStage& stage, uint32_t slot,
                                            LaneValues& values) {
    const QuantizationOptions& options = stage.options;
    if (stage.map.weigh_input) {
      const float weight = stage.map.weights[slot];
      raw_.Weigh(weight);
      if (options.activation != Activation::kNone) up_.Weigh(weight);
    }
    const int hadamard = options.hadamard;
    if constexpr (sizeof(T) == 2) {
      if (hadamard != 0 && StaysPacked(options)) HadamardOfPairs<T>(raw_.vectors, hadamard);
    }
    raw_.ToFloats(values);
    if (options.activation != Activation::kNone) {
      LaneValues ups;
      up_.ToFloats(ups);
      ActivateLane(options, values, ups);
    }
    if (hadamard == 0 || StaysPacked(options)) return;
    sizeof(T) == 4 || options.hadamard_in_f32 ? HadamardOfFloats<float>(values, hadamard)
                                              : HadamardOfFloats<T>(values, hadamard);
  }

  // Whether Transform leaves its values in raw() too, two to a word.
  static __device__ __forceinline__ bool StaysPacked(const QuantizationOptions& options) {
    return sizeof(T) == 2 && options.activation == Activation::kNone && !options.hadamard_in_f32;
  }
  __device__ __forceinline__ const RawValues<T>& raw() const { return raw_; }

 private:
  RawValues<T> raw_;
  RawValues<T> up_;
};

}  // namespace moed::internal
