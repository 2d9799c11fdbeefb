// The plan of most calls: ids for a run of at most 1024 experts, of which nothing is dropped. Each
// of a block's first threads has one slot and each of its last has one expert, so the slots are
// ranked while the experts are laid out, between two barriers. No block waits for another.
#include <bit>
#include <cub/warp/warp_scan.cuh>

#include "moed/kernels/plan/quick_counts.cuh"

namespace moed::internal {
namespace {

constexpr int kQuadSlots = 4 * kWarpSize;  // four warps, whose counts share a word
constexpr int kMostBlocks = PartCounts::kParts * PartCounts::kPartBlocks;
static_assert(kMaxPlanParts <= kMostBlocks, "blocks that only write padding read counts too");

struct DefaultOutputs {
  static MOED_HOST_DEVICE void Fix(QuickCall& call, auto& fix) {
    PlanStage& stage = call.stage;
    fix(stage.filter.choices.form, Choices::Form::kI32);
    fix(stage.pad_to_capacity, false);
    fix(stage.ends, nullptr);
    fix(stage.row_slots, nullptr);
    fix(stage.tile_experts, nullptr);
    fix(stage.tile_limits, nullptr);
    fix(stage.num_tiles, nullptr);
  }
};

template <int kQuads>
struct QuickTables {
  // The last of 32 ascending starts that is at most `row`.
  static __device__ __forceinline__ int Search(const uint32_t* starts, uint32_t row) {
    const uint32_t* found = starts;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) found += found[step] <= row ? step : 0;
    return found - starts;
  }

  // If the whole warp asks about rows of one expert, its lanes share the search.
  __device__ __forceinline__ RowOwner OwnerOf(uint32_t row, bool one_expert) const {
    const auto search = [&](const uint32_t* starts) {
      return one_expert ? __popc(__ballot_sync(kAllLanes, starts[Lane()] <= row)) - 1
                        : Search(starts, row);
    };
    const int first = search(group_rows) * kWarpSize;
    const int expert = first + search(own[0] + first);
    return {expert, rest[expert]};
  }

  // The choices of an expert in the block's earlier warps.
  __device__ __forceinline__ int InEarlierWarps(int warp, int expert) const {
    const int own_quad = kQuads == 1 ? 0 : warp / 4U;
    uint32_t sum = __dp4a(own[own_quad][expert], PartCounts::OnesInBytes(warp % 4U), 0U);
#pragma unroll
    for (int quad = 0; quad < kQuads - 1; ++quad) {
      sum = __dp4a(quad < own_quad ? own[quad][expert] : 0U, PartCounts::OnesInBytes(4), sum);
    }
    return sum;
  }

  ExpertTable own[kQuads];  // a byte for each warp's choices; at last, own[0] has the offsets
  ExpertTable before;  // choices in earlier blocks; then the block's first row within the group
  ExpertTable rest;    // the other choices; at last, the ends
  uint32_t group_rows[kWarpSize + 1];  // the first row of each group of 32 experts, and num_rows
};

__device__ __forceinline__ void StoreExpert(const QuickCall& call, int expert, int offset,
                                            int count, int used) {
  const PlanStage& stage = call.stage;
  StoreIfWanted(stage.counts, expert, count);
  StoreIfWanted(stage.offsets, expert, offset);
  StoreIfWanted(stage.ends, expert, offset + count);
  if (expert != 0) return;
  StoreIfWanted(stage.offsets, stage.filter.local_experts, used);
  StoreIfWanted(stage.num_rows, 0, used);
  StoreIfWanted(stage.num_dropped, 0, 0);
  StoreIfWanted(stage.num_tiles, 0, call.align.Quotient(used));
}

template <Counts kCounts, class Preset>
__global__ void __launch_bounds__(kQuickExperts)
    QuickPlanKernel(const __grid_constant__ QuickCall given) {
  using Scan = cub::WarpScan<int>;
  constexpr int kQuads = kCounts == Counts::kEarlier ? kQuickExperts / kQuadSlots : 1;
  __shared__ QuickTables<kQuads> tables;
  __shared__ Scan::TempStorage scans[kWarpSize];
  const QuickCall call = Fixed<Preset>(given);
  const PlanStage& stage = call.stage;
  const int experts = stage.filter.local_experts;
  const int block_slots = kQuads == 1 ? kQuadSlots : 1 << call.block_shift;
  const int begin = kCounts == Counts::kOwn ? 0 : blockIdx.x * block_slots;
  const int end = min(begin + block_slots, stage.slots);
  const int slot = begin + threadIdx.x;
  // Telling the compiler that this is the same across a warp spares it checks for divergence.
  const int warp = FromLane(Warp(), 0);
  const int group = BlockWarps() - 1 - warp;
  const int expert = group * kWarpSize + Lane();
  const bool lays_out = group * kWarpSize < experts;
  if (lays_out) {
#pragma unroll
    for (ExpertTable& table : tables.own) table[expert] = 0;
    if (kCounts == Counts::kRecounted) tables.before[expert] = tables.rest[expert] = 0;
  }
  if (threadIdx.x <= kWarpSize) tables.group_rows[threadIdx.x] = 0;
  __syncthreads();
  AwaitPreviousKernel();

  const int chosen = EntryOf(stage.filter, slot, end);
  int before = 0;
  int count = 0;
  if (kCounts == Counts::kRecounted) {
    CountRun(stage.filter, 0, stage.slots,
             [&](int counted) { return counted < begin ? tables.before : tables.rest; });
  } else if (kCounts == Counts::kEarlier && expert < experts) {
    const PartCounts counts(stage, expert);
    const int2 sums = counts.Sums(blockIdx.x / PartCounts::kPartBlocks);
    before = sums.x + counts.Earlier(blockIdx.x);
    count = sums.y;
  }
  if (chosen < experts)
    atomicAdd(&tables.own[kQuads == 1 ? 0 : warp / 4U][chosen], 1 << warp % 4U * 8);
  __syncthreads();

  int offset = 0;
  if (lays_out) {
    if (kCounts == Counts::kOwn) {
      count = __dp4a(tables.own[0][expert], PartCounts::OnesInBytes(4), 0U);
    } else if (kCounts == Counts::kRecounted && expert < experts) {
      before = tables.before[expert];
      count = before + tables.rest[expert];
    }
    const int rows = call.align.Quotient(count + stage.align - 1U) * stage.align;
    const int group_rows = __reduce_add_sync(kAllLanes, rows);
    atomicAdd(tables.group_rows + Lane() + 1, Lane() >= group ? group_rows : 0);
    Scan(scans[group]).ExclusiveSum(rows, offset);
    tables.before[expert] = offset + before;
  }
  int place = 0;
  if (begin + warp * kWarpSize < end) {
    place = __popc(SameExpertLanes(chosen, chosen < experts, experts) & LowerLanes()) +
            tables.InEarlierWarps(warp, chosen);
  }
  __syncthreads();

  const int used = tables.group_rows[kWarpSize];
  if (slot < end) {
    const int row = tables.group_rows[chosen / 32U] + tables.before[chosen] + place;
    // Only a caller who rewrites the ids meanwhile can take a row past the end.
    StoreSlot(stage, slot, call.slots_per_token.Quotient(slot), chosen,
              chosen < experts && row < stage.rows ? row : -1);
  }
  if (lays_out) {
    offset += tables.group_rows[group];
    if (begin == 0 && expert < experts) StoreExpert(call, expert, offset, count, used);
  }
  if (VisitsEveryRow(stage)) {
    if (lays_out) {
      tables.own[0][expert] = offset;
      tables.rest[expert] = offset + count;
    }
    __syncthreads();
  }
  StorePadding(stage, used,
               [&](int row) { return tables.OwnerOf(row, stage.align % kWarpSize == 0); });
}

bool IsQuick(const PlanStage& stage) {
  const SlotFilter& filter = stage.filter;
  const Choices::Form form = filter.choices.form;
  const int64_t padding = int64_t{std::min(filter.local_experts, stage.slots)} * (stage.align - 1);
  return (form == Choices::Form::kI32 || form == Choices::Form::kI64) && filter.IsRangeCheck() &&
         filter.local_experts <= kQuickExperts && stage.slots <= kMostBlocks * kQuickExperts &&
         stage.capacity >= stage.slots && !stage.pad_to_capacity &&
         stage.rows >= (stage.slots + padding) / stage.align * stage.align;
}

template <class Preset>
void LaunchQuickPlan(const QuickCall& call, bool recounts, const Grid& grid, CudaQueue& queue) {
  if (!recounts) {
    const int threads = std::max(call.stage.filter.local_experts, 1 << call.block_shift);
    Launch(queue, CountPartsKernel<Preset>,
           {.blocks = PartCounts::kParts, .threads = std::min(threads, 1024), .followed = true},
           call);
    Launch(queue, QuickPlanKernel<Counts::kEarlier, Preset>, grid, call);
  } else if (grid.blocks > 1) {
    Launch(queue, QuickPlanKernel<Counts::kRecounted, Preset>, grid, call);
  } else {
    Launch(queue, QuickPlanKernel<Counts::kOwn, Preset>, grid, call);
  }
}

}  // namespace

bool TryQuickPlan(const PlanStage& stage, CudaQueue& queue) {
  if (!IsQuick(stage)) return false;
  // Measured on the H100: up to here, counting every id in every block beats a second kernel.
  const bool recounts = stage.slots <= 16384;
  const unsigned block_slots =
      recounts ? kQuadSlots : std::bit_ceil<unsigned>(CeilDiv(stage.slots, kMostBlocks));
  const int wanted_threads = std::max<int>(block_slots + stage.filter.local_experts,
                                           recounts ? CeilDiv(stage.slots, 4) : 0);
  const int threads = std::min(RoundUp(wanted_threads, kWarpSize), kQuickExperts);
  const Grid grid{std::max({CeilDiv(stage.slots, block_slots), PaddingBlocks(stage, threads), 1}),
                  threads};
  const QuickCall call{.stage = stage,
                       .block_shift = std::countr_zero(block_slots),
                       .slots_per_token = Divisor(stage.filter.choices.slots_per_token),
                       .align = Divisor(stage.align)};
  Matches<DefaultOutputs>(call) ? LaunchQuickPlan<DefaultOutputs>(call, recounts, grid, queue)
                                : LaunchQuickPlan<AnyCall>(call, recounts, grid, queue);
  return true;
}

}  // namespace moed::internal
