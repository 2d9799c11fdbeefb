// Chooses among the instances of the kernel whose work item.cuh describes.
#include "moed/kernels/quantize/item.cuh"
#include "moed/kernels/rows/counted_rows.cuh"

namespace moed::internal {
namespace {

template <class T, Fan kFan, class Preset>
__global__ void __launch_bounds__(1024)
    QuantizeKernel(const __grid_constant__ Pass given, const __grid_constant__ RowGrid grid) {
  const Pass pass = Fixed<Preset>(given);
  const QuantizeStage& stage = pass.stage;
  const RowMap& map = stage.map;
  if (blockIdx.x >= grid.item_blocks) return FinishRows(map, grid, stage.y, stage.width);
  if (GridWarp() >= grid.items) return;
  const uint32_t source = grid.segments.Quotient(GridWarp());
  const Item item(pass, source, GridWarp() - source * grid.segments.value());
  const T* run = item.Run<T>(stage);

  if (map.slot_rows && item.column < stage.width) PrefetchIfEarly(map, run + Lane() * kLaneValues);
  if (kFan != Fan::kOne && map.slot_rows) grid.waves.FetchFirst(GridWarp());
  AwaitPreviousKernel();
  if (map.sparse && !HasAnyRow(map, item.source * pass.slots, pass.slots)) return;
  if (kFan != Fan::kOne) grid.waves.FetchNext(GridWarp());
  QuantizeItem<T, kFan>(pass, item, run);
}

// The warps stay, and share the rows that `counted` says are used. The pass has no counts.
template <class T, class Preset>
__global__ void __launch_bounds__(CountedRows::kThreads)
    QuantizeCountedKernel(const __grid_constant__ Pass given,
                          const __grid_constant__ RowMap counted, int runs, Divisor segments) {
  const Pass pass = Fixed<Preset>(given);
  AwaitPreviousKernel();
  const CountedRows rows(counted, runs);
  const uint32_t items = rows.size() * segments.value();
#pragma unroll 1
  for (uint32_t at = GridWarp(); at < items; at += gridDim.x * BlockWarps()) {
    const uint32_t number = segments.Quotient(at);
    const Item item(pass, rows.Row(number), at - number * segments.value());
    QuantizeItem<T, Fan::kOne>(pass, item, item.Run<T>(pass.stage));
  }
}

// E4M3 from 16-bit values. `kMapped` is for Permute and Dispatch, and the rest for Quantize.
template <GroupScope kScope, bool kMapped, bool kStaged = false,
          Activation kActivation = Activation::kNone>
struct CommonPass {
  static MOED_HOST_DEVICE void Fix(Pass& pass, auto& fix) {
    QuantizeStage& stage = pass.stage;
    fix(pass.scope, kScope);
    fix(pass.staged, kStaged);
    fix(stage.y, Present());
    fix(stage.options.format, Format::kFp8E4M3);
    fix(stage.options.hadamard_in_f32, false);
    fix(stage.options.activation, kActivation);
    if (kScope == GroupScope::kLanes) fix(stage.options.group_size, 128);
    if (kScope == GroupScope::kGiven) fix(stage.given_scales.dtype, DType::kF32);
    FixCommonMap(stage.map, fix);
    if (kMapped) return fix(stage.map.slot_rows.data, Present());
    fix(stage.map.slot_rows.data, nullptr);
    fix(stage.map.row_tokens.data, nullptr);
    fix(stage.map.num_rows.data, nullptr);
    fix(stage.map.row_weights, nullptr);
    fix(stage.map.sparse, false);
    fix(stage.map.verify, false);
  }
};

// The same without rows_per_expert, whose unused division slows a small call by a twentieth.
template <class Preset>
struct Unmasked {
  static MOED_HOST_DEVICE void Fix(Pass& pass, auto& fix) {
    Preset::Fix(pass, fix);
    fix(pass.stage.map.rows_per_expert, 0);
  }
};

template <class T>
auto KernelFor(const Pass& pass) {
  auto* kernel = QuantizeKernel<T, Fan::kMany, AnyCall>;
  const auto offer = [&]<Fan kFan, class Preset>() {
    const int most_slots = kFan == Fan::kOne ? 1 : kFan == Fan::kFew ? kFewSlots : INT32_MAX;
    if (pass.slots <= most_slots && Matches<Preset>(pass)) kernel = QuantizeKernel<T, kFan, Preset>;
  };
  if constexpr (sizeof(T) == 2) {
    offer.template operator()<Fan::kMany, Unmasked<CommonPass<GroupScope::kGiven, false>>>();
    offer.template operator()<Fan::kOne, Unmasked<CommonPass<GroupScope::kGiven, false>>>();
    offer.template operator()<Fan::kOne, Unmasked<CommonPass<GroupScope::kLanes, false>>>();
    offer.template operator()<Fan::kOne, Unmasked<CommonPass<GroupScope::kLanes, false, true>>>();
    offer.template
    operator()<Fan::kOne, CommonPass<GroupScope::kLanes, false, false, Activation::kSiluMul>>();
    offer.template operator()<Fan::kOne, CommonPass<GroupScope::kBlock, false>>();
    offer.template operator()<Fan::kMany, CommonPass<GroupScope::kLanes, true>>();
    offer.template operator()<Fan::kMany, CommonPass<GroupScope::kLanes, true, true>>();
    offer.template operator()<Fan::kFew, CommonPass<GroupScope::kLanes, true>>();
    offer.template operator()<Fan::kFew, Unmasked<CommonPass<GroupScope::kLanes, true>>>();
  }
  return kernel;
}

template <class T, Activation kActivation>
bool TryCounted(Pass pass, int segments, CudaQueue& queue) {
  using Preset = CommonPass<GroupScope::kLanes, false, false, kActivation>;
  if constexpr (sizeof(T) == 2) {
    const RowMap counted = pass.stage.map;
    pass.stage.map.run_counts = {};
    pass.stage.map.sparse = false;
    // Rows that round the scales' pitch up would need zeros.
    if (counted.run_rows == 0 || !counted.skip_padding || counted.rows % 4 != 0 ||
        !Matches<Preset>(pass))
      return false;
    // A device that cannot be asked must still get a launch, which then reports it.
    const int most_blocks = std::max(4 * DeviceAttribute(cudaDevAttrMultiProcessorCount), 1);
    const int64_t blocks = std::min<int64_t>(
        CeilDiv(int64_t{counted.rows} * segments, CountedRows::kWarps), most_blocks);
    Launch(queue, QuantizeCountedKernel<T, Preset>, {blocks, CountedRows::kThreads}, pass, counted,
           counted.rows / counted.run_rows, Divisor(segments));
  }
  return sizeof(T) == 2;
}

GroupScope ScopeOf(const QuantizeStage& stage) {
  if (!ComputesScales(stage.options.scaling)) return GroupScope::kGiven;
  if (stage.NeedsMagnitudes()) return GroupScope::kMeasured;
  return stage.GroupsFitLanes() ? GroupScope::kLanes : GroupScope::kBlock;
}

void RunPass(const QuantizeStage& stage, GroupScope scope, CudaQueue& queue) {
  constexpr int kFillingWarps = 4096;
  const RowMap& map = stage.map;
  const int segments = CeilDiv(stage.width, kWarpValues);
  const int64_t slots = int64_t{map.tokens} * map.slots_per_token;
  const bool per_slot = map.weigh_input || (stage.options.scaling == Scaling::kPerExpert &&
                                            slots * segments <= kFillingWarps);
  Pass pass{.stage = stage,
            .scope = scope,
            .staged = !AlignedTo16(stage.width, stage.x, stage.y),
            .slots = per_slot ? 1 : map.slots_per_token,
            .sources_per_token = Divisor(per_slot ? map.slots_per_token : 1)};
  pass.stage.map.sparse = map.sparse || (per_slot && map.rows < slots);
  const int64_t sources = slots / pass.slots;
  // Measured on the H100.
  const int block_warps = pass.slots == 1 && sources * segments > kFillingWarps ? 8 : 4;
  RowGrid grid(map, sources, segments, scope == GroupScope::kBlock ? segments : block_warps);
  if (scope == GroupScope::kMeasuring) grid.padding_blocks = 0;
  Grid shape = grid.grid(pass.staged ? grid.block_warps * kWarpValues * SizeOf(stage.dtype) : 0);
  shape.followed = scope == GroupScope::kMeasuring;
  if (!per_slot && !pass.staged && stage.options.activation == Activation::kNone) {
    grid.waves = Waves(map, stage.x, int64_t{stage.width} * SizeOf(stage.dtype), segments);
    if (scope == GroupScope::kLanes) shape.blocks_per_sm = ScatterBlocksPerSm(map, stage.width);
  }
  WithFloatType(stage.dtype, [&]<class T>(T) {
    if (TryCounted<T, Activation::kSiluMul>(pass, segments, queue) ||
        TryCounted<T, Activation::kNone>(pass, segments, queue))
      return;
    Launch(queue, KernelFor<T>(pass), shape, pass, grid);
  });
}

}  // namespace

void RunOnCuda(const QuantizeStage& stage, CudaQueue& queue) {
  if (stage.NeedsMagnitudes()) {
    Fill(queue, stage.magnitudes, stage.Sources() * stage.groups, 0);
    RunPass(stage, GroupScope::kMeasuring, queue);
  }
  RunPass(stage, ScopeOf(stage), queue);
}

}  // namespace moed::internal
