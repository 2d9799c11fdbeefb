// Each expert's rows are cut into groups that fit the cache, and each group's columns into pieces.
// Threads take runs of pieces, so that with few rows each weight is read once, by one thread.
#include <algorithm>
#include <vector>

#include "moed/kernels/core/cpu/parallel.h"
#include "moed/kernels/core/cpu/targets.h"
#include "moed/kernels/experts/activation.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moed/kernels/experts/project_cpu.cc"
#include "hwy/foreach_target.h"
#include "moed/kernels/experts/products_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {
namespace {

constexpr int kColumnsAtOnce = 256;

void LoadToken(const Operand& source, int64_t row, bool unzipped, float* to) {
  const int padded = RoundUp(source.width, kStepValues);
  Widen(source.dtype, source.values, row * source.width, source.width, to);
  std::fill(to + source.width, to + padded, 0.0F);
  if (!unzipped) return;
  for (int i = 0; i < padded; i += kStepValues) {
    const Pair pair = Unzip(hn::Load(kFloats, to + i), hn::Load(kFloats, to + i + kLanes));
    hn::Store(pair.even, kFloats, to + i);
    hn::Store(pair.odd, kFloats, to + i + kLanes);
  }
}

// `sums` has the columns' outputs in the matrix's order, with up's from kColumnsAtOnce on when they
// are a half of their own.
void StoreColumns(const ProjectStage& stage, int expert, int row, int first, int count,
                  const float* sums) {
  HWY_ALIGN float values[kColumnsAtOnce] = {};
  const bool pairs = stage.gated() && stage.options.interleaved;
  const int up = pairs ? 1 : stage.gated() ? kColumnsAtOnce : 0;
  const float input_weight = stage.InputWeight(row);
  for (int i = 0; i < count; ++i) {
    const float* sum = sums + (pairs ? 2 * i : i);
    values[i] = Finished(stage, sum[0] * input_weight + stage.Bias(expert, first + i, 0),
                         sum[up] * input_weight + stage.Bias(expert, first + i, 1));
  }
  HWY_ALIGN std::byte narrow[sizeof(values)];
  Narrow(stage.target_dtype, values, count, narrow, 0);
  const int64_t size = SizeOf(stage.target_dtype);
  std::memcpy(static_cast<std::byte*>(stage.target) + (int64_t{row} * stage.width() + first) * size,
              narrow, count * size);
}

void ProjectColumns(const ProjectStage& stage, const RowGroup& group, int begin, int end) {
  const Multiplier multiplier = MultiplierOf(stage.matrices);
  // The extra line keeps the tokens from sharing the same sets of the cache.
  const int64_t pitch = RoundUp(stage.source.width, kStepValues) + kCacheLine / sizeof(float);
  const Scratch<float> tokens(group.rows * pitch);
  for (int i = 0; i < group.rows; ++i) {
    LoadToken(stage.source, stage.SourceRow(group.first_row + i), multiplier.unzipped,
              &tokens[i * pitch]);
  }
  constexpr int64_t kSumPitch = int64_t{2} * kColumnsAtOnce;
  const Scratch<float> sums(group.rows * kSumPitch);
  const int outputs_per_column = stage.gated() && stage.options.interleaved ? 2 : 1;
  for (int first = begin; first < end; first += kColumnsAtOnce) {
    const int count = std::min(kColumnsAtOnce, end - first);
    for (int half = 0; half < stage.matrices.halves; ++half) {
      multiplier.multiply({.matrices = stage.matrices,
                           .expert = group.expert,
                           .first_output = stage.OutputOf(first, half),
                           .outputs = count * outputs_per_column,
                           .tokens = tokens.data(),
                           .token_pitch = pitch,
                           .token_count = group.rows,
                           .sums = &sums[int64_t{half} * kColumnsAtOnce],
                           .sum_pitch = kSumPitch});
    }
    for (int i = 0; i < group.rows; ++i) {
      StoreColumns(stage, group.expert, group.first_row + i, first, count, &sums[i * kSumPitch]);
    }
  }
}

}  // namespace
}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moed::internal {
namespace {

std::vector<RowGroup> GroupRows(const ProjectStage& stage) {
  constexpr int kGroupValues = 128 << 10;  // as F32, half of a common L2 cache
  const int most = std::clamp(kGroupValues / stage.source.width, 8, 64);
  std::vector<RowGroup> groups;
  for (int expert = 0; expert < stage.matrices.experts; ++expert) {
    int row = stage.FirstRow(expert);
    const int end = stage.FirstRow(expert + 1);
    for (auto left = static_cast<int>(CeilDiv<int64_t>(end - row, most)); left > 0; --left) {
      groups.push_back({expert, row, (end - row) / left});
      row += groups.back().rows;
    }
  }
  return groups;
}

}  // namespace

HWY_EXPORT(ProjectColumns);

void RunOnCpu(const ProjectStage& stage, ThreadPool* threads) {
  const std::vector<RowGroup> groups = GroupRows(stage);
  if (groups.empty()) return;
  const auto count = static_cast<int>(groups.size());
  const int width = stage.width();
  // A transposed matrix is read along its outputs, so narrow pieces would be short reads.
  const int least_columns = stage.matrices.transposed ? 128 : 16;
  const int piece_columns =
      std::max(least_columns, CeilDiv(width, std::min(INT32_MAX / count, width)));
  const int pieces = CeilDiv(width, piece_columns);
  const int64_t rows = stage.FirstRow(stage.matrices.experts);
  const int64_t weights = int64_t{stage.matrices.inputs} * stage.matrices.outputs / pieces;
  const int64_t cost = weights * (2 + rows / count / 2);
  ParallelFor(threads, count * pieces, cost, [&](int begin, int end) {
    while (begin < end) {
      const int first = begin % pieces;
      const int taken = std::min(end - begin, pieces - first);
      HWY_DYNAMIC_DISPATCH(ProjectColumns)
      (stage, groups[begin / pieces], first * piece_columns,
       std::min((first + taken) * piece_columns, width));
      begin += taken;
    }
  });
}

}  // namespace moed::internal
#endif
