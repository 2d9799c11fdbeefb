#pragma once

#include "moed/kernels/core/search.h"
#include "moed/kernels/core/stage.h"
#include "moed/kernels/experts/expert_options.h"
#include "moed/kernels/experts/expert_weights.h"

namespace moed::internal {

// The rows that a projection multiplies.
struct Operand {
  // Two BF16 values whose sum is the value to 16 bits let tensor cores multiply F16 and F32 rows.
  static constexpr int kPlanes = 2;
  MOED_HOST_DEVICE int PlanePitch() const { return RoundUp(width, 8); }
  MOED_HOST_DEVICE int planes_per_row() const { return dtype == DType::kBF16 ? 1 : kPlanes; }
  MOED_HOST_DEVICE int CopyRowBytes() const { return 2 * RoundUp(width, 128); }

  const void* values = nullptr;
  DType dtype = DType::kNone;
  int rows = 0;
  int width = 0;
  uint16_t* planes = nullptr;  // [rows, kPlanes, PlanePitch()] unless dtype is BF16; the GPU's
};

// Fills an operand's planes.
struct SplitStage : Operand {};
inline void RunOnCpu(const SplitStage& /*stage*/, ThreadPool* /*threads*/) {}
void RunOnCuda(const SplitStage& stage, CudaQueue& queue);

// ExpertMatrices, checked.
struct Matrices {
  WeightFormat format() const { return WeightFormatOf(dtype, scale_dtype); }
  bool HasNibbles() const { return dtype == DType::kU8 || dtype == DType::kI32; }

  const void* values = nullptr;
  DType dtype = DType::kNone;
  const void* scales = nullptr;
  FloatArray bias;
  int experts = 1;
  int outputs = 0;
  int inputs = 0;
  bool transposed = false;
  int halves = 1;  // 2 when all the gate's outputs come first, and then all of up's
  DType scale_dtype = DType::kNone;
  int group = 0;  // inputs that share a scale, in a format of four bits
  const float* row_scales = nullptr;
  const uint8_t* zero_points = nullptr;
  bool ordered = false;  // `order` is null too while the workspace is measured
  const int32_t* order = nullptr;
  StatusWord* status = nullptr;  // for a bad order

  MOED_HOST_DEVICE int64_t OrderOffset(int expert, int half) const {
    return (int64_t{expert} * halves + half) * inputs;
  }

  // Which row of `scales` an FP8 matrix's row uses.
  MOED_HOST_DEVICE int64_t Fp8ScaleRow(int expert, int output) const {
    const int half_outputs = outputs / halves;
    const int half = output >= half_outputs ? 1 : 0;
    return (int64_t{expert} * halves + half) * CeilDiv(half_outputs, kFp8Block) +
           (output - half * half_outputs) / kFp8Block;
  }
};

// Consecutive rows of one expert, which a thread or a block multiplies together.
struct RowGroup {
  int expert = 0;
  int first_row = 0;
  int rows = 0;
};

// The choices of a call with one token. They need no plan, which saves a kernel: each slot is the
// row of the same number, and a group by itself.
struct LoneToken {
  static constexpr int kMostSlots = 32;  // a lane for each

  Choices ids;
  int first_expert = 0;
  int32_t* slot_rows = nullptr;  // optional; the stage fills it in as Plan would
};

// What becomes of a product once its bias is added.
enum class Finish : uint8_t { kNone, kSigmoid, kActivation };

// Multiplies each row by the matrix of its expert. Each sum takes its terms in an order that
// depends only on the device and the matrices' shape.
struct ProjectStage {
  MOED_HOST_DEVICE bool gated() const { return finish == Finish::kActivation && options.gated(); }
  MOED_HOST_DEVICE int width() const { return gated() ? matrices.outputs / 2 : matrices.outputs; }

  // The matrix row behind a column of `target`: for `half` 0 its g, and for 1 its u.
  MOED_HOST_DEVICE int OutputOf(int column, int half) const {
    if (!gated()) return column;
    return options.interleaved ? 2 * column + half : half * width() + column;
  }

  MOED_HOST_DEVICE float Bias(int expert, int column, int half) const {
    if (!matrices.bias) return 0;
    return matrices.bias[int64_t{expert} * matrices.outputs + OutputOf(column, half)];
  }

  MOED_HOST_DEVICE int FirstRow(int expert) const {
    return offsets == nullptr ? expert * rows : offsets[expert];
  }
  MOED_HOST_DEVICE int SourceRow(int row) const {
    if (row_tokens != nullptr) return row_tokens[row];
    return source.rows == 1 ? 0 : row;
  }
  MOED_HOST_DEVICE float InputWeight(int row) const {
    return slot_weights ? slot_weights[lone.ids ? row : row_slots[row]] : 1;
  }

  // Negative for a slot that has no expert here.
  MOED_HOST_DEVICE int LoneExpert(int slot) const {
    return lone.ids.Expert(slot, lone.first_expert + matrices.experts) - lone.first_expert;
  }
  MOED_HOST_DEVICE void StoreLoneRow(int slot) const {
    if (lone.slot_rows != nullptr && slot < rows)
      lone.slot_rows[slot] = LoneExpert(slot) < 0 ? -1 : slot;
  }

  MOED_HOST_DEVICE bool HasExpert(int row) const {
    return lone.ids ? LoneExpert(row) >= 0 : row < FirstRow(matrices.experts);
  }
  MOED_HOST_DEVICE int ExpertOf(int row) const {
    if (lone.ids) return LoneExpert(row);
    return offsets == nullptr ? 0 : LastAtOrBelow(offsets, matrices.experts, row);
  }

  // The shape of source_copy for 4-bit weights. An order is its expert's own, so with one the copy
  // has each of the stage's rows, and a version of them all for each half.
  MOED_HOST_DEVICE int CopiedVersions() const { return matrices.ordered ? matrices.halves : 1; }
  MOED_HOST_DEVICE int64_t CopiedRows() const {
    return int64_t{matrices.ordered ? rows : source.rows} * source.planes_per_row();
  }

  Matrices matrices;
  Operand source;
  int rows = 0;                         // the most that the experts can have together
  const int32_t* offsets = nullptr;     // [experts + 1]; null when one expert has all the rows
  const int32_t* row_tokens = nullptr;  // null when each row reads its own row of `source`
  FloatArray slot_weights;              // optional; multiplies a row's input
  const int32_t* row_slots = nullptr;   // with slot_weights
  LoneToken lone;  // if it has ids, it stands for offsets, row_tokens and row_slots
  Finish finish = Finish::kNone;
  ExpertOptions options;
  void* target = nullptr;  // [rows, width()], aligned to 16 bytes; rows of no expert are unwritten
  DType target_dtype = DType::kF32;  // or BF16
  // Whether the call has too many tokens for its bits to be promised not to depend on them.
  bool large = false;

  // The rest is for the GPU.

  // Scratch for `source` in another form, which an order needs and large batches on scaled weights
  // gain from. With `source_scales` it is FP8 with a scale for each row, which doubles the tensor
  // cores' speed. Otherwise it has CopyRowBytes() for each copied row.
  uint8_t* source_copy = nullptr;
  float* source_scales = nullptr;
  // Optional scratch that lets blocks take tiles as they come free. An expert's first projection
  // clears its own word and the next, which is the second's.
  uint32_t* tiles_taken = nullptr;
  // An expert's second projection. Nothing writes its offsets or weights while the first one runs.
  bool second = false;
};
void RunOnCpu(const ProjectStage& stage, ThreadPool* threads);
void RunOnCuda(const ProjectStage& stage, CudaQueue& queue);

}  // namespace moed::internal
