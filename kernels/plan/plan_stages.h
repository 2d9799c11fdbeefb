#pragma once

#include "moed/kernels/core/stage.h"

namespace moed::internal {

// The most blocks, or threads, that share a plan.
constexpr int kMaxPlanParts = 128;

// Orders choices for Drop::kLightest: the larger key stays. No two slots have the same key.
MOED_HOST_DEVICE uint64_t KeepKey(float weight, int slot) {
  const uint32_t by_weight = static_cast<uint32_t>(OrderedKey(weight)) ^ 0x80000000U;
  return uint64_t{by_weight} << 32 | ~static_cast<uint32_t>(slot);
}

// Decides which local expert, if any, a slot wants a row from.
struct SlotFilter {
  Choices choices;
  int experts = 0;
  int local_experts = 0;
  int first_expert = 0;
  int expert_stride = 1;
  IndexArray expert_map;
  bool merge_duplicates = false;
  const uint64_t* cutoffs = nullptr;  // [L], from CutoffStage; null keeps every weight
  FloatArray weights;
  StatusWord* status = nullptr;

  // Whether LocalExpert is no more than a range check.
  bool IsRangeCheck() const {
    return !expert_map && expert_stride == 1 && !merge_duplicates && cutoffs == nullptr;
  }
  bool IsPlain() const { return choices.form == Choices::Form::kI32 && IsRangeCheck(); }

  MOED_HOST_DEVICE int LocalExpert(int slot) const {
    const int expert = choices.Expert(slot, experts);
    if (expert < 0) return -1;
    const int local = ToLocal(expert);
    if (local < 0 || (merge_duplicates && Repeats(slot, expert))) return -1;
    return cutoffs != nullptr && KeepKey(weights[slot], slot) < cutoffs[local] ? -1 : local;
  }

  MOED_HOST_DEVICE int ToLocal(int expert) const {
    if (expert_map) {
      const int64_t local = expert_map[expert];
      if (local >= -1 && local < local_experts) return static_cast<int>(local);
      Report(status, Fault::kBadExpertMap, expert);
      return -1;
    }
    const int distance = expert - first_expert;
    const int local = expert_stride == 1 ? distance : distance / expert_stride;
    return distance >= 0 && local < local_experts && local * expert_stride == distance ? local : -1;
  }

  MOED_HOST_DEVICE bool Repeats(int slot, int expert) const {
    for (int other = slot - slot % choices.slots_per_token; other < slot; ++other) {
      if (choices.Expert(other, experts) == expert) return true;
    }
    return false;
  }
};

// Copies the choices, with -1 where a token has already named the expert. SlotFilter::Repeats looks
// at all of a token's earlier slots, which is quicker than this only while they are few.
struct DistinctStage {
  static constexpr int kLeastSlots = 17;

  Choices choices;
  int tokens = 0;
  int experts = 0;
  int32_t* ids = nullptr;
};
void RunOnCpu(const DistinctStage& stage, ThreadPool* threads);
void RunOnCuda(const DistinctStage& stage, CudaQueue& queue);

// A stable counting sort of the slots by local expert. An expert keeps its first `capacity`
// choices. Offsets are clamped to `rows` and what lies beyond is dropped, which is kTooFewRows
// unless `truncate` is set.
struct PlanStage {
  SlotFilter filter;
  int slots = 0;  // T * K
  int rows = 0;   // R
  int align = 1;
  int capacity = INT32_MAX;
  bool pad_to_capacity = false;
  bool truncate = false;
  // With cutoffs: the number of choices before them, of which num_dropped counts those not kept.
  const int32_t* choices_before_cutoffs = nullptr;
  int32_t* part_counts = nullptr;  // scratch [kMaxPlanParts, L]

  int32_t* counts = nullptr;
  int32_t* offsets = nullptr;
  int32_t* num_rows = nullptr;
  int32_t* num_dropped = nullptr;
  int32_t* slot_rows = nullptr;
  int32_t* row_tokens = nullptr;
  int32_t* row_experts = nullptr;
  int32_t* ends = nullptr;
  int32_t* row_slots = nullptr;
  int32_t* tile_experts = nullptr;
  int32_t* tile_limits = nullptr;
  int32_t* num_tiles = nullptr;

  // The rows, padding included, of an expert that keeps `kept` choices.
  MOED_HOST_DEVICE uint32_t RowsFor(int kept) const {
    if (pad_to_capacity) return capacity;
    return align == 1 ? kept : RoundUp(static_cast<uint32_t>(kept), align);
  }
};
void RunOnCpu(const PlanStage& stage, ThreadPool* threads);
void RunOnCuda(const PlanStage& stage, CudaQueue& queue);

// From a plan without capacity or padding, finds each expert's `capacity`-th largest KeepKey, or 0
// where it has no more choices than that. `capacity` is at least 1. A slot in `row_slots` outside
// [0, slots), which only a caller who rewrites the ids meanwhile can cause, has key 0.
struct CutoffStage {
  int local_experts = 0;
  int slots = 0;
  int capacity = 0;
  const int32_t* offsets = nullptr;
  const int32_t* row_slots = nullptr;
  FloatArray weights;
  uint64_t* cutoffs = nullptr;

  MOED_HOST_DEVICE uint64_t KeyAt(int64_t row) const {
    const int slot = row_slots[row];
    return slot >= 0 && slot < slots ? KeepKey(weights[slot], slot) : 0;
  }
};
void RunOnCpu(const CutoffStage& stage, ThreadPool* threads);
void RunOnCuda(const CutoffStage& stage, CudaQueue& queue);

// The outputs that have a line per token, and the counts per rank.
struct TokenTablesStage {
  // The first E % ranks ranks hold one expert more than the others.
  MOED_HOST_DEVICE int RankOf(int expert) const {
    const int fewer = filter.experts / ranks;
    const int larger = filter.experts % ranks;
    return expert < larger * (fewer + 1) ? expert / (fewer + 1) : (expert - larger) / fewer;
  }

  SlotFilter filter;
  int tokens = 0;
  int ranks = 0;
  const int32_t* slot_rows = nullptr;  // given with expert_rows

  int32_t* expert_rows = nullptr;
  int32_t* rank_counts = nullptr;
  uint8_t* token_ranks = nullptr;
};
void RunOnCpu(const TokenTablesStage& stage, ThreadPool* threads);
void RunOnCuda(const TokenTablesStage& stage, CudaQueue& queue);

}  // namespace moed::internal
