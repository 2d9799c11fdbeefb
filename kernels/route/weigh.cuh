// The end of routing, for a warp that knows its token's experts: lane i has slot i, and slot
// i + 32 too where kPerLane is 2.
#pragma once

#include <cuda_bf16.h>

#include "moed/kernels/core/cuda/warp.cuh"
#include "moed/kernels/route/route_stages.h"
#include "moed/kernels/route/score.h"

namespace moed::internal {

// Within two ulps over the whole range, and without the IEEE division's slow path for zeros.
__device__ __forceinline__ float Divide(float dividend, float divisor) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(dividend), "f"(divisor));
  return quotient;
}

// PointScore of kSigmoid, without a branch.
__device__ __forceinline__ float SigmoidScore(float logit) {
  return Divide(1, 1 + expf(-fmaxf(logit, -INFINITY)));
}

__device__ __forceinline__ float LogitAt(const Gate& gate, int64_t token, int column) {
  return EffectiveLogit(gate.logits[token * gate.columns + column], gate.router.soft_cap);
}

__device__ __forceinline__ float WarpLargest(float value) {
  return FromOrderedKey(__reduce_max_sync(kAllLanes, OrderedKey(value)));
}

template <int kPerLane>
struct Chosen {
  int ids[kPerLane];        // -1 for none
  float weights[kPerLane];  // scores, until they are weighed
};

// The routed scores lie in the first kSpan lanes; the rest are zero.
template <int kSpan, int kPerLane>
__device__ __forceinline__ float Norm(const Chosen<kPerLane>& chosen, float order) {
  float sum = 0;
  if (order == 1) {
#pragma unroll
    for (const float score : chosen.weights) sum += score;
    return WarpSum<kSpan>(sum);
  }
  const float largest = WarpLargest(fmaxf(chosen.weights[0], chosen.weights[kPerLane - 1]));
  if (largest == 0) return 0;
#pragma unroll
  for (const float score : chosen.weights) sum += powf(score / largest, order);
  return largest * powf(WarpSum<kSpan>(sum), 1 / order);
}

template <int kPerLane>
__device__ __forceinline__ void StoreDense(const SelectStage& stage, int64_t token,
                                           const Chosen<kPerLane>& chosen) {
  const int experts = stage.experts + stage.router.shared_experts;
  float sums[kPerLane] = {};
  for (int slot = 0; slot < stage.slots; ++slot) {
    const bool low = slot < kWarpSize;
    const int id = FromLane(low ? chosen.ids[0] : chosen.ids[kPerLane - 1], slot);
    const float weight = FromLane(low ? chosen.weights[0] : chosen.weights[kPerLane - 1], slot);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sums[i] += id == chosen.ids[i] ? weight : 0;
  }
  const auto store = [&](int expert, float weight, uint8_t set) {
    if (stage.dense_weights != nullptr) stage.dense_weights[token * experts + expert] = weight;
    if (stage.mask != nullptr) stage.mask[token * experts + expert] = set;
  };
  for (int expert = Lane(); expert < experts; expert += kWarpSize) store(expert, 0, 0);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (chosen.ids[i] >= 0) store(chosen.ids[i], sums[i], 1);
  }
}

template <int kPerLane>
__device__ __forceinline__ void StoreExtras(const SelectStage& stage, int64_t token,
                                            const Chosen<kPerLane>& chosen) {
  float residual = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int slot = i * kWarpSize + Lane();
    const int id = chosen.ids[i];
    if (stage.packed != nullptr && slot < stage.slots) {
      stage.packed[token * stage.slots + slot] =
          id * 65536 | __bfloat16_as_ushort(__float2bfloat16_rn(chosen.weights[i]));
    }
    if (stage.expert_load != nullptr && id >= 0) {
      atomicAdd(reinterpret_cast<unsigned long long*>(stage.expert_load) + id, 1);
    }
    if (id >= stage.experts - stage.router.zero_experts && id < stage.experts) {
      residual += chosen.weights[i];
    }
  }
  if (stage.residual_weights != nullptr) {
    residual = WarpSum(residual);
    if (Lane() == 0) stage.residual_weights[token] = residual;
  }
  if (stage.dense_weights != nullptr || stage.mask != nullptr) StoreDense(stage, token, chosen);
}

// Takes the routed slots' ids and scores, with -1 and 0 in all others. Adds the shared experts,
// turns scores into weights, and stores every output.
template <int kSpan, int kPerLane>
__device__ __forceinline__ void WeighAndStore(const SelectStage& stage, int64_t token, bool active,
                                              Chosen<kPerLane>& chosen) {
  const RouterOptions& router = stage.router;
  bool fixed[kPerLane] = {};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int shared = i * kWarpSize + Lane() - router.top_k;
    if (shared < 0 || shared >= router.shared_experts) continue;
    chosen.ids[i] = stage.experts + shared;
    fixed[i] = !router.shared_logits;
    if (!fixed[i])
      chosen.weights[i] = PointScore(LogitAt(stage, token, chosen.ids[i]), router.score);
  }
  const float norm =
      router.renormalize ? Norm<kSpan>(chosen, router.norm_order) + router.norm_epsilon : 1;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    int& id = chosen.ids[i];
    float& weight = chosen.weights[i];
    weight = norm > 0 ? Divide(weight, norm) : 0;
    if (stage.expert_scales && id >= 0 && !fixed[i]) weight *= stage.expert_scales[id];
    weight = fixed[i] ? router.shared_weight : weight * router.scale;
    if (!active) id = -1;
    if (id < 0) weight = 0;

    const int slot = i * kWarpSize + Lane();
    const int64_t at = token * stage.slots + slot;
    if (slot >= stage.slots) continue;
    if (stage.weights != nullptr) stage.weights[at] = weight;
    if (stage.wide_ids) {
      static_cast<int64_t*>(stage.ids)[at] = id;
    } else if (stage.ids != nullptr) {
      static_cast<int32_t*>(stage.ids)[at] = id;
    }
  }
  StoreExtras(stage, token, chosen);
}

}  // namespace moed::internal
