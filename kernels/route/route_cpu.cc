// Threads take ranges of tokens, and vectors run along a token's experts, so a token's result
// cannot depend on its batch.
#include <algorithm>
#include <numeric>

#include "moed/kernels/core/cpu/parallel.h"
#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/core/cpu/targets.h"
#include "moed/kernels/route/choices_cpu.h"
#include "moed/kernels/route/route_stages.h"
#include "moed/kernels/route/score.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moed/kernels/route/route_cpu.cc"
#include "hwy/foreach_target.h"
#include "moed/kernels/route/scores_cpu-inl.h"
#include "moed/kernels/route/top_k_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {
namespace {

float LargestOf(Ints keys) { return FromOrderedKey(hn::GetLane(hn::MaxOfLanes(kInts, keys))); }

// The sum of the best `terms` ranks, which are one or two.
float SumOfBestFew(const int32_t* keys, int count, int terms) {
  Ints first = LoadKeys(keys, 0, count);
  Ints second = hn::Set(kInts, kNoKey);
  for (int i = kLanes; i < count; i += kLanes) {
    const Ints next = LoadKeys(keys, i, count);
    second = hn::Max(second, hn::Min(first, next));
    first = hn::Max(first, next);
  }
  const Ints best = hn::MaxOfLanes(kInts, first);
  const float largest = FromOrderedKey(hn::GetLane(best));
  if (terms == 1) return largest;
  const auto holds_best = hn::Eq(first, best);
  if (hn::CountTrue(kInts, holds_best) > 1) return largest + largest;
  return largest + LargestOf(hn::IfThenElse(holds_best, second, first));
}

// Picks a token's experts from their keys.
class Picker {
 public:
  explicit Picker(const Gate& gate)
      : router_(gate.router),
        experts_(gate.experts),
        group_size_(gate.experts / gate.router.groups),
        top_k_(gate.experts),
        groups_(gate.router.groups),
        group_keys_(gate.router.groups),
        eligible_keys_(gate.experts) {}

  void Pick(const int32_t* keys, int32_t* ids) const {
    if (router_.groups == 1) {
      std::copy_n(top_k_.Find(keys, experts_, router_.top_k), router_.top_k, ids);
      return;
    }
    PickGroups(keys);
    const int eligible = router_.top_groups * group_size_;
    const int32_t* best = top_k_.Find(EligibleKeys(keys), eligible, router_.top_k);
    for (int k = 0; k < router_.top_k; ++k) {
      ids[k] = groups_[best[k] / group_size_] * group_size_ + best[k] % group_size_;
    }
  }

 private:
  float GroupRank(const int32_t* keys) const {
    if (router_.group_terms <= 2) return SumOfBestFew(keys, group_size_, router_.group_terms);
    const int32_t* best = top_k_.Find(keys, group_size_, router_.group_terms);
    float sum = 0;
    for (int i = 0; i < router_.group_terms; ++i) sum += FromOrderedKey(keys[best[i]]);
    return sum;
  }

  // Lists the best groups in groups_ by rising index, which keeps the order of tied experts.
  void PickGroups(const int32_t* keys) const {
    for (int64_t group = 0; group < router_.groups; ++group) {
      group_keys_[group] = OrderedKey(GroupRank(keys + group * group_size_));
    }
    const int last =
        top_k_.Find(group_keys_.data(), router_.groups, router_.top_groups)[router_.top_groups - 1];
    int chosen = 0;
    for (int group = 0; group < router_.groups; ++group) {
      groups_[chosen] = group;
      chosen += group_keys_[group] > group_keys_[last] - (group <= last ? 1 : 0) ? 1 : 0;
    }
  }

  const int32_t* EligibleKeys(const int32_t* keys) const {
    for (int64_t chosen = 0; chosen < router_.top_groups; ++chosen) {
      const int32_t* from = keys + int64_t{groups_[chosen]} * group_size_;
      int32_t* to = eligible_keys_.data() + chosen * group_size_;
      for (int i = 0; i < group_size_; i += kLanes)
        hn::StoreU(hn::LoadU(kInts, from + i), kInts, to + i);
    }
    return eligible_keys_.data();
  }

  RouterOptions router_;
  int experts_;
  int group_size_;
  TopK top_k_;
  Scratch<int32_t> groups_;
  Scratch<int32_t> group_keys_;
  Scratch<int32_t> eligible_keys_;
};

void ReadForcedIds(const SelectStage& stage, int64_t token, int32_t* ids) {
  for (int k = 0; k < stage.router.top_k; ++k) {
    const int64_t id = stage.forced_ids[token * stage.router.top_k + k];
    ids[k] = id >= 0 && id < stage.experts ? static_cast<int32_t>(id) : -1;
  }
}

void SelectTokens(const SelectStage& stage, int begin, int end) {
  const TokenScores scores(stage);
  const Picker picker(stage);
  ChoiceWriter writer(stage);
  TokenChoices choices;
  // The shared experts keep the last slots.
  std::iota(choices.ids.begin() + stage.router.top_k, choices.ids.begin() + stage.slots,
            stage.experts);
  for (int token = begin; token < end; ++token) {
    if (stage.padding.Has(token)) {
      writer.WriteInactive(token);
      continue;
    }
    scores.Read(token);
    if (stage.forced_ids) {
      ReadForcedIds(stage, token, choices.ids.data());
    } else {
      picker.Pick(scores.Rank(), choices.ids.data());
    }
    scores.ScoreChoices(ScoredSlots(stage), choices);
    writer.Write(token, choices);
  }
}

}  // namespace
}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moed::internal {

HWY_EXPORT(SelectTokens);

void RunOnCpu(const SelectStage& stage, ThreadPool* threads) {
  constexpr int64_t kColumnCost = 16;
  constexpr int64_t kSlotCost = 256;
  ParallelFor(threads, stage.tokens, stage.columns * kColumnCost + stage.slots * kSlotCost,
              [&](int begin, int end) {
                HWY_DYNAMIC_DISPATCH(SelectTokens)
                (stage, begin, end);
              });
}

void RunOnCpu(const ReplicaStage& stage, ThreadPool* threads) {
  constexpr int64_t kSlotCost = 128;
  ParallelFor(threads, stage.slots, kSlotCost, [&](int begin, int end) {
    for (int slot = begin; slot < end; ++slot) stage.Assign(slot);
  });
}

}  // namespace moed::internal
#endif
