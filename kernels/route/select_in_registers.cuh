// Routes one token with one warp, each lane holding up to N consecutive experts of one group.
// Ranks use the GPU's approximate exponential, which is good to 4e-6; the K weights are then worked
// out again in full.
#pragma once

#include <algorithm>
#include <bit>

#include "moed/kernels/core/activation.h"
#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/core/cuda/values.cuh"
#include "moed/kernels/route/top_k.cuh"
#include "moed/kernels/route/weigh.cuh"

namespace moed::internal {

constexpr int kMostPerLane = 32;

// A group has a power of two of lanes.
struct LaneLayout {
  explicit LaneLayout(const SelectStage& stage)
      : group_size(stage.experts / stage.router.groups),
        group_shift(5 - std::bit_width(std::min(stage.router.groups, kWarpSize) - 1U)),
        per_lane(CeilDiv(group_size, 1 << group_shift)),
        dense(per_lane * kWarpSize == stage.experts &&
              AlignedTo16(int64_t{stage.columns} * SizeOf(stage.logits.dtype), stage.logits.data,
                          stage.bias.data)) {}

  // Where the lane's experts start within its group.
  __device__ __forceinline__ int Offset(int lane) const {
    return (lane & ((1 << group_shift) - 1)) * per_lane;
  }
  __device__ __forceinline__ int First(int lane) const {
    return (lane >> group_shift) * group_size + Offset(lane);
  }
  __device__ __forceinline__ int Count(int groups) const {
    return Lane() >> group_shift < groups ? min(group_size - Offset(Lane()), per_lane) : 0;
  }

  int group_size;
  int group_shift;
  int per_lane;
  bool dense;  // every lane is full, and rows are aligned
};

inline bool FitsRegisters(const SelectStage& stage) {
  const RouterOptions& router = stage.router;
  return !stage.forced_ids && router.score != Score::kSparseMixer && stage.slots <= kWarpSize &&
         router.groups <= kWarpSize && (router.groups == 1 || router.group_terms <= 2) &&
         LaneLayout(stage).per_lane <= kMostPerLane;
}

// Positions from `count` on are left as they are. `whole` says that all N are there and aligned.
template <int N>
__device__ __forceinline__ void LoadLane(FloatArray array, int64_t first, int count, bool whole,
                                         float (&values)[N]) {
  if (array.dtype == DType::kF32) {
    const float* floats = static_cast<const float*>(array.data) + first;
    if (N % 4 == 0 && whole) {
#pragma unroll
      for (int i = 0; i + 4 <= N; i += 4) {
        Unpack<float>(*reinterpret_cast<const uint4*>(floats + i), values + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) values[i] = floats[i];
      }
    }
    return;
  }
  const uint16_t* halves = static_cast<const uint16_t*>(array.data) + first;

  uint16_t bits[N];
  if (N % 4 == 0 && whole) {
#pragma unroll
    for (int i = 0; i + 4 <= N; i += 4) {
      const uint2 four = *reinterpret_cast<const uint2*>(halves + i);
      memcpy(bits + i, &four, sizeof(four));
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) bits[i] = i < count ? halves[i] : 0;
  }
  if (array.dtype == DType::kBF16) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = i < count ? Bf16ToFloat(bits[i]) : values[i];
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = i < count ? F16ToFloat(bits[i]) : values[i];
  }
}

// Gives NaN for NaN, as Logistic does.
__device__ __forceinline__ float QuickSqrtSoftplus(float logit) {
  const bool tiny = logit < -20;
  const float decay = QuickExp2(fabsf(logit) * (tiny ? -kLog2OfE / 2 : -kLog2OfE));
  // log(1 + decay) is 2 atanh(z), with z at most a third.
  const float z = decay * QuickInverse(2 + decay);
  float series = 0;
#pragma unroll
  for (int power = 13; power >= 1; power -= 2) series = fmaf(series, z * z, 2.0F / power);
  float root;
  asm("sqrt.approx.ftz.f32 %0, %1;"
      : "=f"(root)
      : "f"(fmaf(series, z, fminf(fmaxf(logit, 0), FLT_MAX))));
  return tiny ? decay : root;
}

// A logit as the softmax sees it: finite or -inf.
__device__ __forceinline__ float Bounded(float logit) {
  return fminf(fmaxf(logit, -INFINITY), FLT_MAX);
}

struct Softmax {
  float largest = 0;
  float sum = 1;
};

// Leaves the numerators in `terms`.
template <int N>
__device__ __forceinline__ Softmax SoftmaxOf(const float (&logits)[N], float (&terms)[N]) {
  float largest = -FLT_MAX;
#pragma unroll
  for (const float logit : logits) largest = fmaxf(largest, logit);
  largest = fminf(WarpLargest(largest), FLT_MAX);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    terms[i] = QuickExp2((Bounded(logits[i]) - largest) * kLog2OfE);
    sum += terms[i];
  }
  return {largest, fmaxf(WarpSum(sum), 1)};  // less only where every term is zero
}

__device__ __forceinline__ int KeyOfRank(float rank) {
  const int bits = __float_as_int(fmaxf(rank, -INFINITY));
  return bits ^ ((bits >> 31) & INT_MAX);
}

// Whether this lane's group is among the best. `best` and `second` are the lane's own.
__device__ __forceinline__ bool InTopGroup(const RouterOptions& router, int shift, int best,
                                           int second) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    if (step >= shift) break;
    const int other_best = __shfl_xor_sync(kAllLanes, best, 1 << step);
    const int other_second = __shfl_xor_sync(kAllLanes, second, 1 << step);
    second = max(min(best, other_best), max(second, other_second));
    best = max(best, other_best);
  }
  const int mine = Lane() >> shift;
  const int key =
      router.group_terms == 1 ? best : KeyOfRank(FromOrderedKey(best) + FromOrderedKey(second));
  // The lanes of a group share the comparisons with the other groups.
  const int lanes = 1 << shift;
  const unsigned own_lanes = (kAllLanes >> (kWarpSize - lanes)) << (mine << shift);
  int better = 0;
#pragma unroll 2
  for (int first = 0; first < router.groups; first += lanes) {
    const int group = first + (Lane() & (lanes - 1));
    const int other = FromLane(key, group << shift);
    const bool wins = group < router.groups && other > (group < mine ? key - 1 : key);
    better += __popc(__ballot_sync(kAllLanes, wins) & own_lanes);
  }
  return mine < router.groups && better < router.top_groups;
}

// kRounds is 8, with the routed slots in the first 8 lanes, or 0 for any number.
template <int N, int kRounds>
__device__ __forceinline__ void SelectInRegisters(const SelectStage& stage,
                                                  const LaneLayout& layout, int token) {
  const RouterOptions& router = stage.router;
  const bool whole = layout.dense && layout.per_lane == N;
  const int first = layout.First(Lane());
  const int count = whole ? N : layout.Count(router.groups);
  float logits[N];
  float ranks[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    logits[i] = NAN;
    ranks[i] = 0;
  }
  LoadLane(stage.logits, int64_t{token} * stage.columns + first, count, whole, logits);
  if (stage.bias) LoadLane(stage.bias, first, count, whole, ranks);
  const bool active = !stage.padding.Has(token);
  if (router.soft_cap > 0) {
#pragma unroll
    for (float& logit : logits) logit = EffectiveLogit(logit, router.soft_cap);
  }

  const bool by_logit = !stage.bias && router.groups == 1;
  // Renormalizing cancels the softmax's sum, and the first choice then has the largest logit.
  const bool sum_cancels = by_logit && router.renormalize && router.norm_epsilon == 0;
  Softmax softmax;
  float terms[N];
  if (router.score == Score::kSoftmax && !sum_cancels) softmax = SoftmaxOf(logits, terms);
  if (by_logit) {
#pragma unroll
    for (int i = 0; i < N; ++i) ranks[i] = fminf(fmaxf(logits[i] + 0.0F, -INFINITY), FLT_MAX);
  } else if (router.score == Score::kSigmoid) {
#pragma unroll
    for (int i = 0; i < N; ++i) ranks[i] += Logistic(logits[i]);
  } else if (router.score == Score::kSoftmax) {
    const float inverse = QuickInverse(softmax.sum);
#pragma unroll
    for (int i = 0; i < N; ++i)
      ranks[i] = isnan(logits[i]) ? NAN : fmaf(terms[i], inverse, ranks[i]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) ranks[i] += QuickSqrtSoftplus(logits[i]);
  }

  int keys[N];
  int sorted[N];
#pragma unroll
  for (int i = 0; i < N; ++i) keys[i] = KeyOfRank(ranks[i]);
  if (!whole) {
#pragma unroll
    for (int i = 0; i < N; ++i) keys[i] = i < count ? keys[i] : kNoKey;
  }
  memcpy(sorted, keys, sizeof(keys));
  SortDescending(sorted);
  // A lane that never wins never reaches its other keys.
  if (router.groups > 1 &&
      !InTopGroup(router, layout.group_shift, sorted[0], N > 1 ? sorted[N > 1] : kNoKey)) {
    sorted[0] = kNoKey;
  }

  const bool chose = Lane() < router.top_k;
  // A bias sets apart the experts whose 16-bit logits are equal.
  const Winner winner = FindWinners<kRounds>(sorted, router.top_k, static_cast<bool>(stage.bias));
  const int id = layout.First(winner.lane) + WinningPosition(keys, winner, chose);
  float logit = by_logit ? FromOrderedKey(winner.key) : LogitAt(stage, token, chose ? id : 0);
  if (!chose) logit = -INFINITY;
  float score;
  if (router.score == Score::kSoftmax) {
    score = sum_cancels ? SoftmaxTerm(logit, FromLane(logit, 0))
                        : Divide(SoftmaxTerm(logit, softmax.largest), softmax.sum);
  } else if (router.score == Score::kSigmoid) {
    score = SigmoidScore(logit);
  } else {
    score = PointScore(logit, Score::kSqrtSoftplus);
  }
  Chosen<1> chosen{{chose ? id : -1}, {score}};
  WeighAndStore<kRounds == 0 ? kWarpSize : kRounds>(stage, token, active, chosen);
}

}  // namespace moed::internal
