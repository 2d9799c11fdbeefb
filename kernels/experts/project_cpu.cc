// Each expert's rows are cut into groups that fit the cache, and each group's columns into pieces.
// Threads take runs of pieces, so that with few rows each weight is read once, by one thread.
#include <algorithm>
#include <vector>

#include "moed/kernels/core/cpu/nodes.h"
#include "moed/kernels/core/cpu/parallel.h"
#include "moed/kernels/core/cpu/targets.h"
#include "moed/kernels/experts/amx/products.h"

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

bool UsesAmx([[maybe_unused]] const ProjectStage& stage) {
#if HWY_TARGET == HWY_AVX3
  // AMX needs MXFP4 decoded first, which takes longer than a few tokens' integer products.
  const bool integers =
      stage.matrices.dtype == DType::kU8 && stage.source.dtype == DType::kBF16 && !stage.large;
  return !integers && amx::HasFormat(stage.matrices) && amx::Usable();
#else
  return false;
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
        if (ordered) Reorder(stage.matrices, group.expert, half, unordered, token);
        std::fill(token + source.width, token + padded_, 0.0F);
        if (multiplier.prepare != nullptr) multiplier.prepare(token, source.width);
      }
    }
  }

  const float* Of(int half) const { return &tokens_[half * up_offset_]; }
  // The extra line keeps the tokens from sharing the same sets of the cache.
  int64_t pitch() const { return padded_ + kCacheLine / int64_t{sizeof(float)}; }

 private:
  static int64_t OrderOffset(const Matrices& matrices, int expert, int half) {
    return (int64_t{expert} * matrices.halves + half) * matrices.inputs;
  }

  static bool HalvesDiffer(const Matrices& matrices, int expert) {
    if (matrices.order == nullptr || matrices.halves == 1) return false;
    const int32_t* up = matrices.order + OrderOffset(matrices, expert, 1);
    return !std::equal(up - matrices.inputs, up, up);
  }

  static void Reorder(const Matrices& matrices, int expert, int half, const float* from,
                      float* to) {
    const int64_t first = OrderOffset(matrices, expert, half);
    const int32_t* order = matrices.order + first;
    const auto inputs = static_cast<uint32_t>(matrices.inputs);
    for (uint32_t i = 0; i < inputs; ++i) {
      const auto input = static_cast<uint32_t>(order[i]);
      if (input >= inputs) Report(matrices.status, Fault::kBadOrder, first + i);
      to[i] = input < inputs ? from[input] : NAN;
    }
  }

  int padded_;
  int64_t up_offset_;
  Scratch<float> tokens_;
};

void ProjectColumns(const ProjectStage& stage, const RowGroup& group, int begin, int end) {
#if HWY_TARGET == HWY_AVX3
  if (UsesAmx(stage)) {
    return amx::ProjectColumns(stage, group, begin, end,
                               [&](const ColumnSums& sums) { StoreColumns(stage, group, sums); });
  }
#endif
  const Multiplier multiplier = MultiplierOf(stage);
  const GroupInputs inputs(stage, group, multiplier);
  const Scratch<float> sums(group.rows * ColumnSums::kPitch);
  for (int first = begin; first < end; first += ColumnSums::kMostColumns) {
    const int count = std::min(ColumnSums::kMostColumns, end - first);
    for (int half = 0; half < stage.matrices.halves; ++half) {
      multiplier.multiply({.matrices = stage.matrices,
                           .expert = group.expert,
                           .first_output = stage.OutputOf(first, half),
                           .outputs = count * OutputsPerColumn(stage),
                           .later_outputs = (end - first - count) * OutputsPerColumn(stage),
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
namespace {

std::vector<RowGroup> GroupLoneRows(const ProjectStage& stage) {
  std::vector<RowGroup> groups;
  for (int slot = 0; slot < stage.rows; ++slot) {
    stage.StoreLoneRow(slot);
    if (const int expert = stage.LoneExpert(slot); expert >= 0) groups.push_back({expert, slot, 1});
  }
  std::ranges::sort(groups, {}, &RowGroup::expert);
  return groups;
}

std::vector<RowGroup> GroupRows(const ProjectStage& stage, bool amx) {
  // The tokens fill half of a common L2 cache as F32, or of the larger one that comes with AMX.
  const int width = stage.source.width;
  const int token_bytes = width * (stage.source.dtype == DType::kBF16 ? 2 : 4);
  const int most = amx ? std::clamp((1 << 20) / token_bytes / 32 * 32, 32, 256)
                       : std::clamp((128 << 10) / width, 8, 64);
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

// Where the pieces of each node's experts end. SpreadOverNodes puts their weights on that node.
std::vector<int64_t> NodeEnds(const std::vector<RowGroup>& groups, int experts, int pieces) {
  const Nodes& nodes = Nodes::Usable();
  std::vector<int64_t> ends;
  for (int node = 1; nodes.count() > 1 && node <= nodes.count(); ++node) {
    const auto end =
        std::ranges::lower_bound(groups, nodes.FirstOf(node, experts), {}, &RowGroup::expert);
    ends.push_back((end - groups.begin()) * pieces);
  }
  return ends;
}

}  // namespace

HWY_EXPORT(ProjectColumns);
HWY_EXPORT(UsesAmx);

void RunOnCpu(const ProjectStage& stage, ThreadPool* threads) {
  const bool amx = HWY_DYNAMIC_DISPATCH(UsesAmx)(stage);
  const std::vector<RowGroup> groups =
      stage.lone.ids ? GroupLoneRows(stage) : GroupRows(stage, amx);
  if (groups.empty()) return;
  const auto count = static_cast<int>(groups.size());
  const int width = stage.width();
  // A transposed matrix is read along its outputs, so narrow pieces would be short reads.
  const int least_columns = stage.matrices.transposed ? 128
                            : amx                     ? 2 * amx::BlockColumns(stage)
                                                      : 16;
  const int piece_columns =
      RoundUp(CeilDiv(width, std::min(INT32_MAX / count, width)), least_columns);
  const int pieces = CeilDiv(width, piece_columns);
  const int64_t rows = stage.lone.ids ? count : stage.FirstRow(stage.matrices.experts);
  const int64_t weights = int64_t{stage.matrices.inputs} * stage.matrices.outputs / pieces;
  const int64_t cost = weights * (2 + rows / count / (amx ? 32 : 2));
  const auto project = [&](int begin, int end) {
    while (begin < end) {
      const int first = begin % pieces;
      const int taken = std::min(end - begin, pieces - first);
      HWY_DYNAMIC_DISPATCH(ProjectColumns)
      (stage, groups[begin / pieces], first * piece_columns,
       std::min((first + taken) * piece_columns, width));
      begin += taken;
    }
  };
  ParallelFor(threads, count * pieces, cost, project,
              NodeEnds(groups, stage.matrices.experts, pieces));
}

}  // namespace moed::internal
#endif
