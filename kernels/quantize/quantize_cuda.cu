// Chooses among the instances of the kernel whose work item.cuh describes.
#include "moed/kernels/quantize/item.cuh"

namespace moed::internal {
namespace {

// A block may have a whole row, in up to 1024 threads.
template <class Preset>
constexpr int kMostThreads = 1024;
template <class Preset>
constexpr int kLeastBlocksPerSm = 0;

template <class T, Fan kFan, class Preset>
__global__ void __launch_bounds__(kMostThreads<Preset>, kLeastBlocksPerSm<Preset>)
    QuantizeKernel(const __grid_constant__ Pass given, const __grid_constant__ RowGrid grid) {
  const Pass pass = Fixed<Preset>(given);
  const QuantizeStage& stage = pass.stage;
  const RowMap& map = stage.map;
  if (blockIdx.x >= grid.item_blocks) return FinishRows(map, grid, stage.y, stage.width);
  WithOwnItem<T, kFan>(
      pass, grid, [&](const Item& item, const T* run) { QuantizeItem<T, kFan>(pass, item, run); });
}

template <class T, class Preset>
__global__ void __launch_bounds__(CountedRows::kThreads)
    QuantizeCountedKernel(const __grid_constant__ Pass given,
                          const __grid_constant__ CountedItems items) {
  const Pass pass = Fixed<Preset>(given);
  items.ForEach(pass, [&](const Item& item) {
    QuantizeItem<T, Fan::kOne>(pass, item, item.Run<T>(pass.stage));
  });
}

// E4M3 from 16-bit values. `kMapped` is for Permute and Dispatch, and the rest for Quantize.
template <GroupScope kScope, bool kMapped, bool kStaged = false,
          Activation kActivation = Activation::kNone>
struct CommonPass {
  static MOED_HOST_DEVICE void Fix(Pass& pass, auto& fix) {
    QuantizeStage& stage = pass.stage;
    fix(pass.scope, kScope);
    fix(stage.options.format, Format::kFp8E4M3);
    fix(stage.options.activation, kActivation);
    fix(stage.options.limit, 0.0F);
    fix(stage.options.interleaved, false);
    if (kScope == GroupScope::kLanes) fix(stage.options.group_size, 128);
    if (kScope == GroupScope::kGiven) fix(stage.given_scales.dtype, DType::kF32);
    FixCommonPass(pass, fix, kMapped, kStaged);
  }
};

// Quantize to E4M3 in groups of 128, after any activation.
struct ActivatedPass {
  static MOED_HOST_DEVICE void Fix(Pass& pass, auto& fix) {
    QuantizationOptions& options = pass.stage.options;
    fix(pass.scope, GroupScope::kLanes);
    fix(options.format, Format::kFp8E4M3);
    fix(options.group_size, 128);
    fix(options.hadamard, 0);
    fix(options.activation, OtherThan<Activation>{Activation::kNone});
    FixCommonPass(pass, fix, /*mapped=*/false);
  }
};

// A preset without rows_per_expert, whose unused division slows a small call by a twentieth.
template <class Preset>
struct Unmasked {
  static MOED_HOST_DEVICE void Fix(Pass& pass, auto& fix) {
    Preset::Fix(pass, fix);
    fix(pass.stage.map.rows_per_expert, 0);
  }
};

// The commonest call waits on memory, and is 3% slower on the H200 with fewer than 48 warps on an
// SM.
using PlainGroups = Unmasked<CommonPass<GroupScope::kLanes, false>>;
template <>
constexpr int kMostThreads<PlainGroups> = 256;
template <>
constexpr int kLeastBlocksPerSm<PlainGroups> = 6;

template <class T>
auto KernelFor(const Pass& pass) {
  auto* kernel = QuantizeKernel<T, Fan::kMany, AnyCall>;
  const auto offer = [&]<Fan kFan, class Preset>() {
    const int most_slots = kFan == Fan::kOne ? 1 : kFan == Fan::kFew ? kFewSlots : INT32_MAX;
    if (pass.slots <= most_slots && Matches<Preset>(pass)) kernel = QuantizeKernel<T, kFan, Preset>;
  };
  offer.template operator()<Fan::kOne, AnyCall>();
  if constexpr (sizeof(T) == 2) {
    offer.template operator()<Fan::kOne, ActivatedPass>();
    offer.template operator()<Fan::kMany, Unmasked<CommonPass<GroupScope::kGiven, false>>>();
    offer.template operator()<Fan::kOne, Unmasked<CommonPass<GroupScope::kGiven, false>>>();
    offer.template operator()<Fan::kOne, PlainGroups>();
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
bool TryCounted(const Pass& pass, CudaQueue& queue) {
  using Preset = CommonPass<GroupScope::kLanes, false, false, kActivation>;
  if constexpr (sizeof(T) == 2) {
    // Rows that round the scales' pitch up would need zeros.
    return pass.stage.map.rows % 4 == 0 &&
           CountedItems::TryLaunch<Preset>(queue, QuantizeCountedKernel<T, Preset>, pass);
  } else {
    return false;
  }
}

GroupScope ScopeOf(const QuantizeStage& stage) {
  if (!ComputesScales(stage.options.scaling)) return GroupScope::kGiven;
  if (stage.NeedsMagnitudes()) return GroupScope::kMeasured;
  return stage.GroupsFitLanes() ? GroupScope::kLanes : GroupScope::kBlock;
}

void RunPass(const QuantizeStage& stage, GroupScope scope, CudaQueue& queue) {
  const PassLaunch launch(stage, scope);
  WithFloatType(stage.dtype, [&]<class T>(T) {
    if (TryCounted<T, Activation::kSiluMul>(launch.pass, queue) ||
        TryCounted<T, Activation::kNone>(launch.pass, queue))
      return;
    Launch(queue, KernelFor<T>(launch.pass), launch.Shape(), launch.pass, launch.grid);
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
