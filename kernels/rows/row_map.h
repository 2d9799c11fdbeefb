#pragma once

#include "moed/kernels/core/stage.h"

namespace moed::internal {

// Where a scatter sends each token, and what it owes the rows that get none: zeros in `y`,
// `row_weights` and `scales`.
struct RowMap {
  int tokens = 0;
  int slots_per_token = 1;
  int rows = 0;           // R
  IndexArray slot_rows;   // null: slot s has row s
  IndexArray row_tokens;  // negative in padding; null when no padding is to be zeroed
  // Without slot_rows, the rows may come in runs of `run_rows`. The first run_counts[i] rows of run
  // i are used, and the rest are padding.
  IndexArray run_counts;
  int run_rows = 0;
  bool skip_padding = false;  // of the runs: it is left unwritten
  // The maps are the caller's, so the stage looks for kBadRow, and for kPlanMismatch: a row whose
  // token has not exactly one slot that names it, or that a slot of another token names.
  bool verify = false;
  bool sparse = false;   // a hint that many tokens have no row
  IndexArray num_rows;   // when given, rows from num_rows[0] on are left unwritten
  bool trimmed = false;  // transposed scales are laid out as if R were num_rows[0]

  FloatArray weights;        // per slot
  bool weigh_input = false;  // a row is F32(x) * weight, rounded to x's dtype
  float* row_weights = nullptr;

  // `scale_words` four-byte words for each row: F32 scales, or four UE8M0 each. A transposed
  // layout has zeros in the up to three rows that round its pitch up to 4.
  uint32_t* scales = nullptr;
  int scale_words = 0;
  bool transposed = false;
  int rows_per_expert = 0;  // when not 0, each run of this many rows is transposed by itself

  StatusWord* status = nullptr;

  MOED_HOST_DEVICE int RunCount(int run) const {
    const int64_t count = run_counts[run];
    if (count >= 0 && count <= run_rows) return static_cast<int>(count);
    Report(status, Fault::kBadCount, run);
    return 0;
  }

  MOED_HOST_DEVICE bool ZeroesPadding() const {
    return row_tokens || (run_counts && !skip_padding);
  }

  // Needs row_tokens or run_counts.
  MOED_HOST_DEVICE bool IsPadding(int row) const {
    return run_counts ? row % run_rows >= RunCount(row / run_rows) : row_tokens[row] < 0;
  }

  // The row of `slot`, or -1.
  MOED_HOST_DEVICE int Row(int slot) const {
    if (!slot_rows) return run_counts && IsPadding(slot) ? -1 : slot;
    const int64_t row = slot_rows[slot];
    if (row >= -1 && row < rows) return static_cast<int>(row);
    Report(status, Fault::kBadRow, slot);
    return -1;
  }

  // The rows that the stage must write.
  MOED_HOST_DEVICE int WrittenRows() const {
    if (!num_rows) return rows;
    const int64_t used = num_rows[0];
    return used < 0 ? 0 : static_cast<int>(used < rows ? used : rows);
  }

  MOED_HOST_DEVICE int64_t ScalePitch() const {
    return RoundUp<int64_t>(trimmed ? WrittenRows() : rows, 4);
  }

  MOED_HOST_DEVICE int64_t ScaleAt(int64_t row, int word, int64_t pitch) const {
    if (!transposed) return row * scale_words + word;
    if (rows_per_expert == 0) return word * pitch + row;
    const int64_t expert = static_cast<uint32_t>(row) / static_cast<uint32_t>(rows_per_expert);
    return row + (expert * (scale_words - 1) + word) * rows_per_expert;
  }

  // With `verify`, call these two for every row and every slot.
  MOED_HOST_DEVICE void VerifyRow(int row) const {
    const int64_t token = row_tokens[row];
    if (token < 0) return;
    int named = 0;
    for (int k = 0, slots = token < tokens ? slots_per_token : 0; k < slots; ++k) {
      named += slot_rows[token * slots_per_token + k] == row ? 1 : 0;
    }
    if (named != 1) Report(status, Fault::kPlanMismatch, row);
  }

  MOED_HOST_DEVICE void VerifySlot(int slot) const {
    const int row = Row(slot);
    if (row >= 0 && row_tokens[row] != slot / slots_per_token) {
      Report(status, Fault::kPlanMismatch, row);
    }
  }
};

}  // namespace moed::internal
