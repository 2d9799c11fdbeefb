#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "moed/models/checkpoint.h"
#include "moed/models/file.h"

namespace moed::internal {

// One matrix's way from a file into a layer's block, where it is [rows, columns].
struct MatrixCopy {
  const File* file = nullptr;  // null gives zeros
  uint64_t from = 0;
  size_t to = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  DType stored = DType::kNone;
  // `stored`, or kF32. A U8 value s that is widened stands for 2^(s - 127).
  DType loaded = DType::kNone;
  bool transposed = false;  // the file has [columns, rows]
};

// `layers` holds the copies for each of the sink's positions.
absl::Status RunCopies(std::span<const std::vector<MatrixCopy>> layers, const LayerSink& sink,
                       int threads);

}  // namespace moed::internal
