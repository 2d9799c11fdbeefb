#include <algorithm>

#include "moed/kernels/experts/hopper/project.h"
#include "moed/kernels/experts/nibbles/project.h"
#include "moed/kernels/experts/project_kernel.cuh"

namespace moed::internal {
namespace {

// A thread splits two neighbouring values.
__global__ void SplitKernel(const __grid_constant__ SplitStage stage) {
  const int row_pairs = stage.PlanePitch() / 2;
  const int64_t row = GridThread() / row_pairs;
  const int pair = static_cast<int>(GridThread() % row_pairs);
  AwaitPreviousKernel();
  if (row >= stage.rows) return;
  const FloatArray values{stage.values, stage.dtype};
  const auto value = [&](int column) {
    return column < stage.width ? values[row * stage.width + column] : 0.0F;
  };
  uint32_t* to = reinterpret_cast<uint32_t*>(stage.planes) + row * Operand::kPlanes * row_pairs;
  SplitPair(value(2 * pair), value(2 * pair + 1), to[pair], to[row_pairs + pair]);
}

// The general kernel's tilings, from those for the fewest rows to those for the most.
template <class Format, int kWide = Format::kBits == 32 ? 1 : 2>
struct Tilings {
  using Few = Tiling<Format, 64, 16, 4, 1, 2 * kWide, 4>;
  using Some = Tiling<Format, 128, 32, 4, 1, Format::kScaled ? 4 : kWide, Format::kScaled ? 3 : 4>;
  using Many = Tiling<Format, 128, 64, 4, 1, kWide, 4>;
  using Most = Tiling<Format, 128, 128, 2, 2, kWide, 3>;
};

template <class Format>
void Project(const ProjectStage& stage, CudaQueue& queue) {
  using Choice = Tilings<Format>;
  const int64_t input_rows = int64_t{stage.rows} * PlanesOf(stage);
  const int64_t mean = MeanInputRows(stage);
  // The most input rows in a tile that leave a block for each SM of a large GPU.
  const int64_t filling = input_rows * CeilDiv(stage.matrices.outputs, 128) / 128;
  // Measured on the H200.
  if (mean <= 12 || filling < 32) return LaunchProject<typename Choice::Few>(stage, queue);
  if (mean <= 24 || filling < 64) return LaunchProject<typename Choice::Some>(stage, queue);
  if (mean <= 96 || filling < 128) return LaunchProject<typename Choice::Many>(stage, queue);
  LaunchProject<typename Choice::Most>(stage, queue);
}

}  // namespace

void RunOnCuda(const SplitStage& stage, CudaQueue& queue) {
  const int64_t pairs = int64_t{stage.rows} * stage.PlanePitch() / 2;
  Launch(queue, SplitKernel, {CeilDiv(pairs, 256), 256}, stage);
}

void RunOnCuda(const ProjectStage& stage, CudaQueue& queue) {
  if (stage.tiles_taken != nullptr && !stage.second) Fill(queue, stage.tiles_taken, 2, 0);
  if (stage.matrices.HasNibbles()) return nibbles::ProjectInAnyFormat(stage, queue);
  if (TryProjectOnHopper(stage, queue)) return;
  switch (stage.matrices.dtype) {
    case DType::kBF16:
      return Project<Bf16Weights>(stage, queue);
    case DType::kF16:
      return Project<F16Weights>(stage, queue);
    case DType::kF32:
      return Project<F32Weights>(stage, queue);
    default:
      return Project<Fp8Weights>(stage, queue);
  }
}

}  // namespace moed::internal
