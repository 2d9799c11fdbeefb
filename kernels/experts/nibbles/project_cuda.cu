// The grouped GEMM for 4-bit weights. Decoding leaves few instructions for anything else, so a
// block stays on its SM, and has a warp that plans, some that load and others that multiply.
#include <algorithm>
#include <bit>

#include "moed/kernels/experts/formats/int4.cuh"
#include "moed/kernels/experts/formats/nvfp4.cuh"
#include "moed/kernels/experts/nibbles/arrange_inputs.cuh"
#include "moed/kernels/experts/nibbles/loaders.cuh"
#include "moed/kernels/experts/nibbles/multiplier.cuh"
#include "moed/kernels/experts/nibbles/planner.cuh"
#include "moed/kernels/experts/nibbles/project.h"

namespace moed::internal::nibbles {
namespace {

// A second projection's weights do not wait for the previous kernel, and the multiplying warps
// store nothing before its results have come.
template <class Shape>
__device__ __forceinline__ void RunBlock(const Call& call) {
  extern __shared__ __align__(1024) uint8_t stages[];
  auto& ring = *reinterpret_cast<Ring*>(stages + call.RingOffset());
  // The shuffle tells the compiler that a warp does not diverge here.
  const int warp = FromLane(Warp(), 0);
  // A warp sets up only one barrier at a time, so several share the work.
  static_assert(Shape::kThreads >= (kMostStages + kQueuedTiles) * kWarpSize);
  if (Lane() == 0) {
    if (warp < kMostStages) {
      ring.full[warp].Initialize(Shape::kLoaders * kWarpSize);
      ring.empty[warp].Initialize(Shape::kMultipliers * kWarpSize);
    } else if (const int slot = warp - kMostStages; slot < kQueuedTiles) {
      ring.planned[slot].Initialize(kWarpSize);
      ring.taken[slot].Initialize((Shape::kLoaders + Shape::kMultipliers) * kWarpSize);
    }
    if (warp == 0) ring.wanted.Initialize(1);
    FenceAsyncUnits();
  }
  __syncthreads();
  if (warp >= Shape::kFirstMultiplier) {
    if constexpr (Shape::kWide) asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    return MultiplyTiles<Shape>(call, SharedAddress(stages), ring, warp - Shape::kFirstMultiplier);
  }
  if constexpr (Shape::kWide) asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
  if (warp == kWeightLoader && call.mapped && Lane() == 0) hopper::PrefetchMap(call.weights);
  if (!call.stage.second || warp >= kInputLoader) AwaitPreviousKernel();
  if (warp == kPlanner) return PlanTiles(call, ring);
  if (warp == kWeightLoader) {
    LoadWeights<Shape>(call, stages, ring);
  } else if (warp >= kInputLoader) {
    LoadInputs<Shape>(call, stages, ring, warp - kInputLoader);
  } else {
    LoadScales<Shape>(call, stages, ring);
  }
  CommitCopies();
  AwaitCopies<0>();
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    ProjectKernel(const __grid_constant__ Call call) {
  if constexpr (!Shape::kWide || hopper::kCompiling) RunBlock<Shape>(call);
}

// The axes are a row's bytes, the rows of a quarter, two quarters, the two pairs of them, and the
// experts.
template <class Shape>
bool MapUnits(Call& call) {
  const Matrices& matrices = call.stage.matrices;
  const cuuint64_t row = matrices.inputs / 2;
  const cuuint64_t outputs = matrices.outputs;
  if (!hopper::Runs() || outputs % 4 != 0 || !AlignedTo16(row, matrices.values)) return false;
  const RowSteps& steps = call.steps;
  call.mapped = hopper::MapBytes(
      matrices.values, {row, outputs / 4, 2, 2, static_cast<cuuint64_t>(matrices.experts)},
      {steps.within * row, steps.to_second * row, steps.to_third * row, outputs * row},
      {Shape::kRowBytes, 8, 2, 2, 1}, call.weights);
  return call.mapped;
}

// For a sheet of `inputs`. `value_bytes` is the size of one scale or zero point.
Windows WindowsOf(const Matrices& matrices, const void* base, int value_bytes, int inputs) {
  if (base == nullptr) return {.bytes = 1};  // reads then stay within the sheet
  const int group = std::max(matrices.group, kRunInputs);
  const int group_bytes = group / matrices.group * value_bytes;
  const int row_bytes = matrices.inputs / matrices.group * value_bytes;
  const bool even = inputs % group == 0;
  const int groups = even ? inputs / group : (inputs - kRunInputs) / group + 2;
  const int step = even ? groups * group_bytes : group_bytes;
  const int starts =
      reinterpret_cast<uintptr_t>(base) % kChunkBytes | row_bytes | step | kChunkBytes;
  const int most_lead = kChunkBytes - (starts & -starts);
  const int needed = groups * group_bytes;
  const uint32_t chunks = std::bit_ceil<uint32_t>(CeilDiv(most_lead + needed, kChunkBytes));
  return {.base = static_cast<const uint8_t*>(base),
          .row_bytes = static_cast<uint32_t>(row_bytes),
          .group_bytes = static_cast<uint32_t>(group_bytes),
          .needed_bytes = needed,
          .bytes = chunks * kChunkBytes,
          .chunk_shift = std::countr_zero(chunks)};
}

// A sheet serves as many stages as keep its windows small.
template <class Shape>
void ChooseSheet(Call& call) {
  constexpr uint32_t kMostWindowBytes = 32;  // measured on the H100 and the H200
  const Matrices& matrices = call.stage.matrices;
  for (call.sheet_shift = std::bit_width<uint32_t>(call.tile_stages - 1);; --call.sheet_shift) {
    const int inputs = Shape::kInputs << call.sheet_shift;
    call.scales = WindowsOf(matrices, matrices.scales, SizeOf(matrices.scale_dtype), inputs);
    call.zero_points = WindowsOf(matrices, matrices.zero_points, 1, inputs);
    if (call.scales.bytes <= kMostWindowBytes || call.sheet_shift == 0) break;
  }
  call.tile_sheets = CeilDiv(call.tile_stages, 1 << call.sheet_shift);
}

// Sets all that follows from a tile's size, and says whether `least_stages` fit.
template <class Shape>
bool FitRing(int units, int input_rows, int least_stages, Call& call) {
  call.tile_units = units;
  call.staged_rows = input_rows;
  call.group_rows = Divisor(input_rows / PlanesOf(call.stage));
  call.inputs_offset = units * Shape::kUnitBytes;
  call.stage_bytes =
      call.inputs_offset + call.stage.CopiedVersions() * input_rows * 2 * Shape::kInputs;
  call.sheet_bytes = units * kUnitRows * call.scales.bytes;
  if (call.zero_points.base != nullptr) {
    call.zero_points.offset = call.sheet_bytes;
    call.sheet_bytes += units * kUnitRows * call.zero_points.bytes;
  }
  const int room = MostSharedBytes() - static_cast<int>(sizeof(Ring)) - 2 * call.sheet_bytes;
  call.stages = std::min(room / call.stage_bytes, kMostStages);
  return call.stages >= least_stages;
}

// A tile multiplies only the rows that it has, so room for more costs just stages of the ring.
template <class Shape>
void ChooseTile(int multiprocessors, Call& call) {
  const ProjectStage& stage = call.stage;
  int input_rows = RoundUp(std::clamp<int64_t>(2 * MeanInputRows(stage) + 12,
                                               Shape::kLeastInputRows, Shape::kMostInputRows),
                           kRowUnit);
  // With little work, smaller tiles give each SM one.
  const int group_blocks =
      std::max<int64_t>(multiprocessors / MostGroups(stage, input_rows / PlanesOf(stage)), 1);
  int units = std::min(CeilDiv(call.matrix_units, group_blocks), kMostUnits);
  while (!FitRing<Shape>(units, input_rows, Shape::kWide ? 3 : 2, call)) {
    if (units > kMostUnits / 2 && !Shape::kWide) {
      units = kMostUnits / 2;
    } else {
      input_rows -= kRowUnit;
    }
  }
}

template <class Shape>
void Project(Call& call, CudaQueue& queue) {
  const ProjectStage& stage = call.stage;
  const Matrices& matrices = stage.matrices;
  call.tile_stages = CeilDiv(matrices.inputs, Shape::kInputs);
  // Planning a tile takes as long as this many stages.
  call.wanting_stage = std::max(call.tile_stages - (Shape::kWide ? 6 : 2), 0);
  ChooseSheet<Shape>(call);
  if (Shape::kWide || matrices.ordered) {
    ArrangeInputs(stage, Shape::kWide, queue);
    call.inputs = stage.source_copy;
    call.input_row_bytes = stage.source.CopyRowBytes();
    call.version_bytes = (stage.CopiedVersions() - 1) * stage.CopiedRows() * call.input_row_bytes;
  }
  const int multiprocessors = Multiprocessors();
  ChooseTile<Shape>(multiprocessors, call);
  constexpr int kLineBytes = 128;
  const uintptr_t starts =
      reinterpret_cast<uintptr_t>(matrices.values) | matrices.inputs / 2 | Shape::kRowBytes;
  call.whole_lines = starts % kLineBytes == 0;
  // A stage that waits for a second one shortens the ring. Measured on the H100 and the H200, long
  // rows gain enough for that to pay even in a short one.
  call.paired = call.whole_lines && call.stages >= (call.tile_stages > 8 ? 4 : 5);
  const int column_tiles = CeilDiv(call.matrix_units, call.tile_units);
  call.band_tiles = Divisor(kBandGroups * column_tiles);
  const int64_t most_tiles = MostGroups(stage, call.group_rows.value()) * column_tiles;
  Launch(queue, ProjectKernel<Shape>,
         {std::min<int64_t>(most_tiles, multiprocessors), Shape::kThreads,
          static_cast<size_t>(MostSharedBytes())},
         call);
}

template <class Format>
void ProjectIn(const ProjectStage& stage, CudaQueue& queue) {
  using Narrow = TileShape<Format, false>;
  using Wide = TileShape<Format, true>;
  const uint32_t pair = OutputOfPair(stage, 1, 0);
  const uint32_t group_runs = std::max(stage.matrices.group / kRunInputs, 1);
  const GlobalRows inputs = InputRowsOf(stage.source);
  Call call{.stage = stage,
            .steps = {2 * pair, pair, static_cast<uint32_t>(OutputOfPair(stage, 0, 1))},
            .group_runs = Divisor(group_runs),
            .group_shift = static_cast<int>(std::bit_width(group_runs - 1)),
            .matrix_units = CeilDiv(stage.matrices.outputs, kUnitRows),
            .inputs = inputs.base,
            .input_row_bytes = inputs.row_bytes};
  // Measured on the H200.
  if (stage.source_copy != nullptr && MeanInputRows(stage) > 16 && MapUnits<Wide>(call)) {
    return Project<Wide>(call, queue);
  }
  MapUnits<Narrow>(call);
  Project<Narrow>(call, queue);
}

}  // namespace

void ProjectInAnyFormat(const ProjectStage& stage, CudaQueue& queue) {
  const Matrices& matrices = stage.matrices;
  if (matrices.format() == WeightFormat::kMxfp4) return ProjectIn<Mxfp4>(stage, queue);
  if (matrices.format() == WeightFormat::kNvfp4) return ProjectIn<Nvfp4>(stage, queue);
  if (PlanesOf(stage) > 1) return ProjectIn<Int4<2>>(stage, queue);
  // A shift then finds the group of a run.
  const bool shifted =
      std::has_single_bit<uint32_t>(matrices.group) || matrices.group == matrices.inputs;
  if (!shifted || matrices.scale_dtype != DType::kBF16 || matrices.zero_points != nullptr ||
      matrices.ordered) {
    return ProjectIn<Int4<1>>(stage, queue);
  }
  ProjectIn<SymmetricInt4>(stage, queue);
}

}  // namespace moed::internal::nibbles
