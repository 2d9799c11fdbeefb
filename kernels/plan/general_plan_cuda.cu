// Any plan, as a stable counting sort in which no block waits for another. Each block owns a run of
// slots, and works out for itself how many choices of each expert come before that run and how many
// there are in all: by counting the ids near it again, and beyond those from counts that an earlier
// kernel made. Within the run, each warp owns a stretch and ranks it 32 slots at a time by ballots.
#include <algorithm>
#include <bit>

#include "moed/kernels/plan/general_plan_block.cuh"

namespace moed::internal {
namespace {

constexpr int kFewestWarps = 4;  // that own slots in a block

// Calls count(slot, expert), with the whole block, for the slots of [begin, end) that are
// `wanted`. Plain ids go four at a time, so `wanted` must change only at multiples of four.
template <bool kPlain, class Wanted, class Count>
__device__ __forceinline__ void CountSlots(const SlotFilter& filter, uint32_t begin, uint32_t end,
                                           Wanted wanted, Count count) {
  if constexpr (kPlain) {
    constexpr int kInFlight = 2;
    const auto* ids = static_cast<const int4*>(filter.choices.data);
    const uint32_t whole = max(end & ~3U, begin);
#pragma unroll 1
    for (uint32_t first = begin + threadIdx.x * 4; first < whole;
         first += kInFlight * blockDim.x * 4) {
      int4 fours[kInFlight];
      bool counted[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t slot = first + i * blockDim.x * 4;
        counted[i] = slot < whole && wanted(slot);
        if (counted[i]) fours[i] = ids[slot / 4];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (!counted[i]) continue;
        for (const int id : {fours[i].x, fours[i].y, fours[i].z, fours[i].w}) {
          count(first + i * blockDim.x * 4, PlainLocalExpert(filter, id));
        }
      }
    }
    begin = whole;
  }
#pragma unroll 1
  for (uint32_t slot = begin + threadIdx.x; slot < end; slot += blockDim.x) {
    if (wanted(slot)) count(slot, ExpertOf<kPlain>(filter, slot));
  }
}

// Counts the slots of this block's part that other blocks own.
template <bool kPlain>
__device__ __forceinline__ void CountNeighbours(const PlanStage& stage, const PlanSplit& split,
                                                int part, const PlanTables& tables) {
  const uint32_t begin = split.Start(blockIdx.x, 0, stage.slots);
  const uint32_t end = split.Start(blockIdx.x + 1, 0, stage.slots);
  CountSlots<kPlain>(
      stage.filter, split.PartStart(part, stage.slots), split.PartStart(part + 1, stage.slots),
      [&](uint32_t slot) { return slot < begin || slot >= end; },
      [&](uint32_t slot, int expert) {
        CountChoice(slot < begin ? tables.before : tables.after, expert);
      });
}

// The last threads do this, since the first have more of the other work.
__device__ __forceinline__ void SumOtherParts(const PlanStage& stage, int parts, int own,
                                              const PlanTables& tables) {
  constexpr int kInFlight = 16;
#pragma unroll 1
  for (int expert = blockDim.x - 1 - threadIdx.x; expert < tables.experts; expert += blockDim.x) {
    int before = 0;
    int all = 0;
#pragma unroll 1
    for (int first = 0; first < parts; first += kInFlight) {
      int counts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int part = first + i;
        counts[i] =
            part < parts && part != own ? stage.part_counts[part * tables.experts + expert] : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < own) before += counts[i];
        all += counts[i];
      }
    }
    atomicAdd(tables.before + expert, before);
    atomicAdd(tables.after + expert, all - before);
  }
}

struct PlanCall {
  PlanStage stage;
  PlanSplit split;
  int blocks;  // of the grid, which may have more for the padding
};

template <bool kPlain>
__global__ void __launch_bounds__(1024, 1) CountKernel(const __grid_constant__ PlanCall call) {
  extern __shared__ int counts[];
  const PlanStage& stage = call.stage;
  const int experts = stage.filter.local_experts;
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = 0;
  __syncthreads();
  AwaitPreviousKernel();
  CountSlots<kPlain>(
      stage.filter, call.split.PartStart(blockIdx.x, stage.slots),
      call.split.PartStart(blockIdx.x + 1, stage.slots), [](uint32_t) { return true; },
      [&](uint32_t, int expert) { CountChoice(counts, expert); });
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    stage.part_counts[blockIdx.x * experts + expert] = counts[expert];
  }
}

template <bool kPlain>
__global__ void __launch_bounds__(1024, 1) PlanKernel(const __grid_constant__ PlanCall call) {
  extern __shared__ int shared[];

  const PlanStage& stage = call.stage;
  const PlanSplit& split = call.split;
  const PlanTables tables(shared, stage.filter.local_experts);
  const uint32_t begin = split.Start(blockIdx.x, Warp(), stage.slots);
  const bool owns = Warp() < split.warps && begin < stage.slots;
  const auto expert_at = [&](uint32_t slot) {
    return owns && slot < stage.slots ? ExpertOf<kPlain>(stage.filter, slot) : -1;
  };
  int* mine = tables.OfWarp(Warp());
  tables.Clear(split.warps);
  __syncthreads();
  AwaitPreviousKernel();

  int expert = expert_at(begin + Lane());
  const int part = min(blockIdx.x >> split.part_shift, split.parts - 1);
  if (split.parts > 1) SumOtherParts(stage, split.parts, part, tables);
  if (call.blocks > 1) CountNeighbours<kPlain>(stage, split, part, tables);
  CountChoice(mine, expert);
#pragma unroll 4
  for (int done = kWarpSize; owns && done < split.warp_slots; done += kWarpSize) {
    CountChoice(mine, expert_at(begin + done + Lane()));
  }
  __syncthreads();

  LayOutExperts<kPlain>(stage, split.warps, tables, blockIdx.x == 0);
#pragma unroll 1
  for (int done = 0; owns && done < split.warp_slots; done += kWarpSize) {
    const uint32_t slot = begin + done + Lane();
    const bool more = done + kWarpSize < split.warp_slots;
    const int next = more ? expert_at(slot + kWarpSize) : -1;
    const int place = TakePlace(mine, expert, tables.experts, more);
    if (slot < stage.slots) {
      const bool kept = expert >= 0 && place < tables.kept[expert];
      StoreSlot(stage, slot, split.slots_per_token.Quotient(slot), expert,
                kept ? tables.offsets[expert] + place : -1);
    }
    expert = next;
  }
  StorePadding(stage, tables.offsets[tables.experts], [&](int row) { return tables.OwnerOf(row); });
}

PlanSplit SplitOf(const PlanStage& stage, bool plain) {
  constexpr int kMostTableEntries = 12288;
  const int batches = std::max<int>(CeilDiv<int64_t>(stage.slots, kWarpSize), 1);

  const int warps = std::min({std::max(CeilDiv(batches, kMaxPlanParts), kFewestWarps), kWarpSize,
                              kMostTableEntries / stage.filter.local_experts});
  const int warp_batches = CeilDiv(batches, warps * kMaxPlanParts);
  const int blocks = CeilDiv(batches, warps * warp_batches);
  // Measured on the H100: up to here, counting every id in every block beats a second kernel.
  const bool recounts = stage.slots <= (plain ? 16384 : 2048);
  const int most_parts = recounts ? 1 : plain ? 32 : 64;
  const int part_shift = std::bit_width(CeilDiv(blocks, most_parts) - 1U);
  return {.blocks = blocks,
          .warps = warps,
          .warp_slots = warp_batches * kWarpSize,
          .parts = CeilDiv(blocks, 1 << part_shift),
          .part_shift = part_shift,
          .slots_per_token = Divisor(stage.filter.choices.slots_per_token)};
}

}  // namespace

void RunOnCuda(const PlanStage& stage, CudaQueue& queue) {
  if (TryQuickPlan(stage, queue)) return;
  const int experts = stage.filter.local_experts;
  const bool plain =
      stage.filter.IsPlain() && AlignedTo16(0, stage.filter.choices.data) && SumsFit32Bits(stage);
  const PlanSplit split = SplitOf(stage, plain);
  const int wanted_threads =
      std::max({experts, split.warps * kWarpSize, stage.slots / split.parts / (plain ? 8 : 1)});
  const int threads = std::min(RoundUp(wanted_threads, kWarpSize), 1024);
  const PlanCall call{stage, split, std::max(split.blocks, PaddingBlocks(stage, threads))};
  if (split.parts > 1) {
    Launch(queue, plain ? CountKernel<true> : CountKernel<false>,
           {.blocks = split.parts,
            .threads = threads,
            .shared_bytes = experts * sizeof(int),
            .followed = true},
           call);
  }
  Launch(queue, plain ? PlanKernel<true> : PlanKernel<false>,
         {call.blocks, threads, PlanTables::Bytes(experts, split.warps)}, call);
}

}  // namespace moed::internal
