// The grouped GEMM on Hopper. One block stays on each SM and takes tiles in turn, with four warps
// that load and eight that multiply. A sum takes its terms in the same order as in the general
// kernel.
#include <algorithm>
#include <array>
#include <bit>

#include "moed/kernels/experts/hopper/loader.cuh"
#include "moed/kernels/experts/hopper/multiplier.cuh"
#include "moed/kernels/experts/hopper/project.h"

namespace moed::internal {
namespace hopper {
namespace {

constexpr int kThreads = kLoaders + kMultiplierWarps * kWarpSize;
constexpr int kRingBytes = (kSharedBytesOnHopper - sizeof(Barriers)) / 1024 * 1024;

template <class Format>
__global__ void __launch_bounds__(kThreads, 1) ProjectKernel(const __grid_constant__ Call call) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t ring[];
  auto& barriers = *reinterpret_cast<Barriers*>(ring + kRingBytes);
  if (threadIdx.x < kMostStages) {
    barriers.full[threadIdx.x].Initialize(kLoaders + 1);
    barriers.empty[threadIdx.x].Initialize(kMultiplierWarps);
    FenceAsyncUnits();
  } else if (threadIdx.x == kWarpSize) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&call.weights));
  }
  __syncthreads();
  AwaitPreviousKernel();
  // The shuffle tells the compiler that a warp does not diverge here.
  if (FromLane(threadIdx.x, 0) < kLoaders) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    LoadTiles<Format>(call, ring, barriers);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    MultiplyTiles<Format>(call, ring, barriers);
  }
#endif
}

// The driver is found at run time, so its functions cannot be linked.
decltype(&cuTensorMapEncodeTiled) FindMapEncoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// The axes are a row's bytes, eight pairs, a pair's two rows, runs of eight pairs, and the experts.
// For transposed matrices they are a row's bytes, the inputs, two of size one, and the experts.
template <class Format>
bool MapWeights(const Matrices& matrices, CUtensorMap& map) {
  using Layout = StageLayout<Format>;
  static const auto encode = FindMapEncoder();
  const cuuint64_t experts = matrices.experts;
  const cuuint64_t outputs = matrices.outputs;
  const cuuint64_t inputs = matrices.inputs;
  const cuuint64_t row = inputs * Format::kBits / 8;
  const bool halves = matrices.halves == 2;
  const cuuint64_t pair = halves ? row : 2 * row;
  std::array<cuuint64_t, 5> sizes = {row, 8, 2, outputs / 16, experts};
  std::array<cuuint64_t, 4> strides = {pair, halves ? outputs / 2 * row : row, 8 * pair,
                                       outputs * row};
  std::array<cuuint32_t, 5> box = {Layout::kRowBytes, 8, 2, kTilePairs / 8, 1};
  if constexpr (kTransposed<Format>) {
    sizes = {2 * outputs, inputs, 1, 1, experts};
    strides = {2 * outputs, outputs * row, outputs * row, outputs * row};
    box = {2 * kTilePairs, Layout::kInputs, 1, 1, 1};
  }
  const std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  return encode != nullptr &&
         encode(
             &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 5, const_cast<void*>(matrices.values),
             sizes.data(), strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             Layout::kRowBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// A tile multiplies only the rows that it has, so room for more costs just stages of the ring. But
// with few tiles, smaller ones keep more SMs busy.
int InputRowsPerTile(const ProjectStage& stage, int column_tiles, int multiprocessors, int most) {
  const int64_t input_rows = int64_t{stage.rows} * PlanesOf(stage);
  const int64_t mean = input_rows / std::min(stage.matrices.experts, stage.rows);
  const int64_t filling = input_rows * column_tiles / multiprocessors;
  const int64_t wanted = std::clamp<int64_t>(std::min(2 * mean + 8, filling), 32, most);
  return static_cast<int>(std::bit_ceil<uint32_t>(wanted));
}

template <class Format>
bool TryProject(const ProjectStage& stage, CudaQueue& queue) {
  using Layout = StageLayout<Format>;
  const Matrices& matrices = stage.matrices;
  if (!AlignedTo16(int64_t{matrices.inputs} * Format::kBits / 8, matrices.values)) return false;
  const int multiprocessors = DeviceAttribute(cudaDevAttrMultiProcessorCount);
  const int column_tiles = CeilDiv(matrices.outputs / 2, kTilePairs);
  const int input_rows =
      InputRowsPerTile(stage, column_tiles, multiprocessors, Layout::kMostInputRows);
  const int group_rows = input_rows / PlanesOf(stage);
  const int64_t most_tiles = MostGroups(stage, group_rows) * column_tiles;
  const int panel_bytes = input_rows * 2 * kPanelInputs;
  const int stage_bytes =
      Layout::kWeightBytes + Layout::kPanels * panel_bytes + Layout::kScaleBytes;
  Call call{.stage = stage,
            .group_rows = Divisor(group_rows),
            .band_tiles = Divisor(kBandGroups * column_tiles),
            .column_tiles = column_tiles,
            .panel_bytes = panel_bytes,
            .stage_bytes = stage_bytes,
            .stages = std::min(kRingBytes / stage_bytes, kMostStages)};
  if (most_tiles > INT32_MAX || !MapWeights<Format>(matrices, call.weights)) return false;
  Launch(queue, ProjectKernel<Format>,
         {std::min<int64_t>(most_tiles, multiprocessors), kThreads, kRingBytes + sizeof(Barriers)},
         call);
  return true;
}

#ifdef MOED_WITH_SM90A
constexpr bool kCompiled = true;
#else
constexpr bool kCompiled = false;
#endif

}  // namespace
}  // namespace hopper

bool TryProjectOnHopper(const ProjectStage& stage, CudaQueue& queue) {
  const Matrices& matrices = stage.matrices;
  if (!hopper::kCompiled || DeviceAttribute(cudaDevAttrComputeCapabilityMajor) != 9) return false;
  if (matrices.outputs % 16 != 0 || reinterpret_cast<uintptr_t>(matrices.scales) % 4 != 0)
    return false;
  if (stage.source.dtype == DType::kBF16 && !AlignedTo16(0, stage.source.values)) return false;
  switch (matrices.dtype) {
    case DType::kBF16:
      return matrices.transposed ? hopper::TryProject<hopper::TransposedBf16Weights>(stage, queue)
                                 : hopper::TryProject<Bf16Weights>(stage, queue);
    case DType::kF8E4M3:
      return hopper::TryProject<Fp8Weights>(stage, queue);
    case DType::kU8:
      return hopper::TryProject<Mxfp4Weights>(stage, queue);
    default:
      return false;
  }
}

}  // namespace moed::internal
