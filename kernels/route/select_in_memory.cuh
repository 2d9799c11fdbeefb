// Routes one token with one warp and its keys in shared memory: for every size and option.
#pragma once

#include "moed/kernels/route/top_k.cuh"
#include "moed/kernels/route/weigh.cuh"

namespace moed::internal {

// A key and its index in one integer, so that the larger is the better and no two are equal.
using Candidate = long long;
constexpr Candidate kNoCandidate = LLONG_MIN;

__device__ __forceinline__ int IndexOf(Candidate candidate) { return ~static_cast<int>(candidate); }

// The best of keys[begin], keys[begin + step], ... that is worse than `bound`.
__device__ __forceinline__ Candidate BestBelow(const int* keys, int begin, int end, int step,
                                               Candidate bound) {
  Candidate best = kNoCandidate;
#pragma unroll 4
  for (int i = begin; i < end; i += step) {
    const Candidate candidate = Candidate{keys[i]} << 32 | static_cast<uint32_t>(~i);
    if (candidate < bound) best = max(best, candidate);
  }
  return best;
}

class MemorySelector {
 public:
  static size_t WarpBytes(const SelectStage& stage) {
    return stage.forced_ids ? 0 : (stage.experts + stage.router.groups) * sizeof(int);
  }

  __device__ __forceinline__ MemorySelector(const SelectStage& stage, int token, int* keys)
      : stage_(stage), router_(stage.router), token_(token), keys_(keys) {}

  __device__ __forceinline__ void Run() {
    if (router_.score == Score::kSoftmax) MeasureSoftmax();
    Chosen<2> chosen{{-1, -1}, {0, 0}};
    if (stage_.forced_ids) {
      ReadForced(chosen);
    } else {
      RankExperts();
      if (router_.groups > 1) ExcludeOtherGroups();
      Choose(chosen);
    }
    if (router_.score == Score::kSparseMixer) {
      Mix(chosen);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (chosen.ids[i] >= 0) chosen.weights[i] = ScoreOf(Logit(chosen.ids[i]));
      }
    }
    WeighAndStore<kWarpSize>(stage_, token_, !stage_.padding.Has(token_), chosen);
  }

 private:
  __device__ __forceinline__ float Logit(int expert) const {
    return LogitAt(stage_, token_, expert);
  }

  __device__ __forceinline__ float ScoreOf(float logit) const {
    if (router_.score != Score::kSoftmax) return PointScore(logit, router_.score);
    return Divide(SoftmaxTerm(logit, largest_), sum_);
  }

  __device__ __forceinline__ void MeasureSoftmax() {
    float largest = -FLT_MAX;
    for (int e = Lane(); e < stage_.experts; e += kWarpSize) largest = fmaxf(largest, Logit(e));
    largest_ = WarpLargest(largest);
    float sum = 0;
    for (int e = Lane(); e < stage_.experts; e += kWarpSize) sum += SoftmaxTerm(Logit(e), largest_);
    sum_ = fmaxf(WarpSum(sum), 1);  // less only where every term is zero
  }

  __device__ __forceinline__ void ReadForced(Chosen<2>& chosen) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = i * kWarpSize + Lane();
      if (slot >= router_.top_k) continue;
      const int64_t id = stage_.forced_ids[int64_t{token_} * router_.top_k + slot];
      if (id >= 0 && id < stage_.experts) chosen.ids[i] = static_cast<int>(id);
    }
  }

  __device__ __forceinline__ void RankExperts() const {
    const bool by_logit = !stage_.bias && router_.groups == 1;
    for (int e = Lane(); e < stage_.experts; e += kWarpSize) {
      float rank = Logit(e);
      if (!by_logit && !isnan(rank)) rank = ScoreOf(rank) + (stage_.bias ? stage_.bias[e] : 0);
      keys_[e] = OrderedKey(rank);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void ExcludeOtherGroups() const {
    const int groups = router_.groups;
    const int size = stage_.experts / groups;
    const int team = max(kWarpSize >> (32 - __clz(groups - 1)), 1);  // lanes to a group
    const int member = Lane() % team;
    int* group_keys = keys_ + stage_.experts;
    for (int first = 0; first < groups; first += kWarpSize / team) {
      const int group = first + Lane() / team;
      const int end = group < groups ? (group + 1) * size : 0;
      Candidate best = LLONG_MAX;
      float sum = 0;
      for (int term = 0; term < router_.group_terms; ++term) {
        best = WarpMax(BestBelow(keys_, group * size + member, end, team, best), team);
        sum += FromOrderedKey(static_cast<int>(best >> 32));
      }
      if (group < groups && member == 0) group_keys[group] = OrderedKey(sum);
    }
    __syncwarp();
    for (int group = Lane() / team; group < groups; group += kWarpSize / team) {
      const int key = group_keys[group];
      int better = 0;
      for (int other = 0; other < groups; ++other) {
        better += group_keys[other] > (other < group ? key - 1 : key) ? 1 : 0;
      }
      if (better < router_.top_groups) continue;
      for (int i = member; i < size; i += team) keys_[group * size + i] = kNoKey;
    }
    __syncwarp();
  }

  __device__ __forceinline__ void Choose(Chosen<2>& chosen) const {
    Candidate mine = BestBelow(keys_, Lane(), stage_.experts, kWarpSize, LLONG_MAX);
    for (int slot = 0; slot < router_.top_k; ++slot) {
      const Candidate best = WarpMax(mine);
      if (slot == Lane()) chosen.ids[0] = IndexOf(best);
      if (slot == Lane() + kWarpSize) chosen.ids[1] = IndexOf(best);
      // The whole warp finds the winning lane's next.
      const int winner = IndexOf(best) % kWarpSize;
      const Candidate next = WarpMax(BestBelow(keys_, winner + Lane() * kWarpSize, stage_.experts,
                                               kWarpSize * kWarpSize, best));
      if (Lane() == winner) mine = next;
    }
  }

  __device__ __forceinline__ void Mix(Chosen<2>& chosen) const {
    for (int slot = 0; slot < router_.top_k; ++slot) {
      const int id = FromLane(slot < kWarpSize ? chosen.ids[0] : chosen.ids[1], slot);
      const float top = FromOrderedKey(keys_[id]);
      float sum = 0;
      for (int e = Lane(); e < stage_.experts; e += kWarpSize) {
        const float logit = FromOrderedKey(keys_[e]);
        if (InMixerWindow(logit, e, top, id, router_.jitter)) sum += SoftmaxTerm(logit, top);
      }
      sum = WarpSum(sum);
      const float score = sum > 0 ? 1 / sum : 0;
      if (slot == Lane()) chosen.weights[0] = score;
      if (slot == Lane() + kWarpSize) chosen.weights[1] = score;
    }
  }

  const SelectStage& stage_;
  const RouterOptions& router_;
  int token_;
  int* keys_;
  float largest_ = 0;
  float sum_ = 1;
};

}  // namespace moed::internal
