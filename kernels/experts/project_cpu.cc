// A thread's share of a projection: some columns for a group of one expert's rows.
#include <algorithm>

#include "moed/kernels/core/cpu/targets.h"
#include "moed/kernels/experts/amx/products.h"
#include "moed/kernels/experts/input_order.h"
#include "moed/kernels/experts/project_shares.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moed/kernels/experts/project_cpu.cc"
#include "hwy/foreach_target.h"
#include "moed/kernels/core/cpu/activation-inl.h"
#include "moed/kernels/experts/products_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {
namespace {

Floats FinishedLanes(const ProjectStage& stage, Floats first, Floats up) {
  if (stage.finish == Finish::kNone) return first;
  if (stage.finish == Finish::kActivation) return ActivateLanes(stage.options, first, up);
  return KeepNaNs(first, Sigmoid(first));
}

int OutputsPerColumn(const ProjectStage& stage) {
  return stage.gated() && stage.options.interleaved ? 2 : 1;
}

template <DType kType>
void StoreColumnsAs(const ProjectStage& stage, const RowGroup& group, const ColumnSums& sums) {
  const Matrices& matrices = stage.matrices;
  const bool pairs = OutputsPerColumn(stage) == 2;
  const int up = (matrices.halves - 1) * ColumnSums::kMostColumns;
  HWY_ALIGN float biases[ColumnSums::kPitch] = {};
  HWY_ALIGN float row_scales[ColumnSums::kPitch];
  const bool scaled = matrices.row_scales != nullptr;
  if (scaled) std::ranges::fill(row_scales, 0.0F);
  for (int64_t half = 0; half < matrices.halves; ++half) {
    const int64_t first = int64_t{group.expert} * matrices.outputs +
                          stage.OutputOf(sums.first_column, static_cast<int>(half));
    const int count = sums.columns * OutputsPerColumn(stage);
    if (matrices.bias) {
      Widen(matrices.bias.dtype, matrices.bias.data, first, count, biases + half * up);
    }
    if (scaled) std::copy_n(matrices.row_scales + first, count, row_scales + half * up);
  }
  for (int row = 0; row < group.rows; ++row) {
    const Floats weight = Splat(stage.InputWeight(group.first_row + row));
    const auto biased = [&](int at) HWY_ATTR {
      Floats sum = hn::Load(kFloats, sums.values + row * ColumnSums::kPitch + at);
      if (scaled) sum = hn::Mul(sum, hn::Load(kFloats, row_scales + at));
      return hn::Add(hn::Mul(sum, weight), hn::Load(kFloats, biases + at));
    };
    const int64_t start = int64_t{group.first_row + row} * stage.width() + sums.first_column;
    for (int i = 0; i < sums.columns; i += kLanes) {
      const Pair both =
          pairs ? Unzip(biased(2 * i), biased(2 * i + kLanes)) : Pair{biased(i), biased(i + up)};
      const Floats values = FinishedLanes(stage, both.even, both.odd);
      if (i + kLanes <= sums.columns) {
        StoreFloats<kType>(values, stage.target, start + i);
      } else {
        float last[kLanes];
        StoreFloats<kType>(values, last, 0);
        std::memcpy(static_cast<std::byte*>(stage.target) + (start + i) * SizeOf(kType), last,
                    (sums.columns - i) * size_t{SizeOf(kType)});
      }
    }
  }
}

void StoreColumns(const ProjectStage& stage, const RowGroup& group, const ColumnSums& sums) {
  if (stage.target_dtype == DType::kBF16) return StoreColumnsAs<DType::kBF16>(stage, group, sums);
  StoreColumnsAs<DType::kF32>(stage, group, sums);
}

// Groups of at least this many rows take AMX.
int LeastAmxRows([[maybe_unused]] const ProjectStage& stage) {
#if HWY_TARGET == HWY_AVX3
  if (!amx::Serves(stage) || !amx::Usable()) return kNoAmx;
  const WeightFormat format = stage.matrices.format();
  if (format == WeightFormat::kFloats || format == WeightFormat::kFp8) return 1;
  if (stage.source.dtype != DType::kBF16) return 1;
  // AMX needs 4-bit weights decoded first, which takes as long as this many tokens' integer
  // products on Emerald Rapids. The two round differently, so only a large call may choose.
  constexpr int kRowsWorthDecoding = 7;
  return stage.large ? kRowsWorthDecoding : kNoAmx;
#else
  return kNoAmx;
#endif
}

// A group's inputs, as the multiplier takes them for each half of the matrix.
class GroupInputs {
 public:
  GroupInputs(const ProjectStage& stage, const RowGroup& group, const Multiplier& multiplier)
      : padded_(RoundUp(stage.source.width, kTokenPadding)),
        up_offset_(HalvesDiffer(stage.matrices, group.expert) ? group.rows * pitch() : 0),
        tokens_(up_offset_ + (group.rows + 1) * pitch()) {
    const Operand& source = stage.source;
    const bool ordered = stage.matrices.order != nullptr;
    float* unordered = &tokens_[up_offset_ + group.rows * pitch()];
    for (int half = 0; half < (up_offset_ == 0 ? 1 : 2); ++half) {
      for (int i = 0; i < group.rows; ++i) {
        float* token = &tokens_[half * up_offset_ + i * pitch()];
        const int64_t row = stage.SourceRow(group.first_row + i);
        Widen(source.dtype, source.values, row * source.width, source.width,
              ordered ? unordered : token);
        if (ordered) PutInOrder(stage.matrices, group.expert, half, unordered, NAN, token);
        std::fill(token + source.width, token + padded_, 0.0F);
        if (multiplier.prepare != nullptr) multiplier.prepare(token, source.width);
      }
    }
  }

  const float* Of(int half) const { return &tokens_[half * up_offset_]; }
  // The extra line keeps the tokens from sharing the same sets of the cache.
  int64_t pitch() const { return padded_ + kCacheLine / int64_t{sizeof(float)}; }

 private:
  int padded_;
  int64_t up_offset_;
  Scratch<float> tokens_;
};

void ProjectColumns(const ProjectStage& stage, const RowGroup& group, int begin, int end) {
#if HWY_TARGET == HWY_AVX3
  if (group.rows >= LeastAmxRows(stage)) {
    return amx::ProjectColumns(stage, group, begin, end,
                               [&](const ColumnSums& sums) { StoreColumns(stage, group, sums); });
  }
#endif
  const Multiplier multiplier = MultiplierOf(stage);
  if (multiplier.start != nullptr) {
    multiplier.start(stage.matrices, group.expert, stage.OutputOf(begin, 0));
  }
  const GroupInputs inputs(stage, group, multiplier);
  const Scratch<float> sums(group.rows * ColumnSums::kPitch);
  for (int first = begin; first < end; first += ColumnSums::kMostColumns) {
    const int count = std::min(ColumnSums::kMostColumns, end - first);
    for (int half = 0; half < stage.matrices.halves; ++half) {
      const bool last_half = half + 1 == stage.matrices.halves;
      const int next_column = last_half ? first + count : first;
      const int next_output = stage.OutputOf(next_column, last_half ? 0 : 1);
      multiplier.multiply({.matrices = stage.matrices,
                           .expert = group.expert,
                           .first_output = stage.OutputOf(first, half),
                           .outputs = count * OutputsPerColumn(stage),
                           .next_output = next_column < end ? next_output : Products::kNoNext,
                           .tokens = inputs.Of(half),
                           .token_pitch = inputs.pitch(),
                           .token_count = group.rows,
                           .sums = &sums[int64_t{half} * ColumnSums::kMostColumns],
                           .sum_pitch = ColumnSums::kPitch});
    }
    StoreColumns(stage, group, {sums.data(), first, count});
  }
}

}  // namespace
}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moed::internal {

HWY_EXPORT(ProjectColumns);
HWY_EXPORT(LeastAmxRows);

void RunOnCpu(const ProjectStage& stage, ThreadPool* threads) {
  ShareProjection(stage, HWY_DYNAMIC_DISPATCH(LeastAmxRows)(stage), threads,
                  [&](const RowGroup& group, int begin, int end) {
                    HWY_DYNAMIC_DISPATCH(ProjectColumns)(stage, group, begin, end);
                  });
}

}  // namespace moed::internal
#endif
